"""The hooks through which a plugin adds native code. Each is called once, to emit what it does."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbgpu.native import U32, U64, Bool, Function, Items
from nbgpu.native.module import current_body
from nbgpu.ptx.syntax import Instruction
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.analysis.routine import Routine
from nbgpu.simulator.state.access import AccessType, BoundedArray, Space
from nbgpu.simulator.state.records import Block, Launch, Thread, Warp
from nbgpu.sizes import round_up


class Fence(enum.IntEnum):
    """The kinds of fence that plugins are told of."""

    BLOCK = 0
    WIDE = 1  # It reaches other blocks.
    ASYNC_PROXY = 2
    MBARRIER_INIT = 3


class Step(NamedTuple):
    """An instruction that is being compiled."""

    kernel: LinkedKernel
    routine: Routine
    instruction: Instruction
    thread: Thread
    pc: U32


class InlineAccess(NamedTuple):
    """An access of optimized code that is known to be in bounds, and is no release."""

    step: Step
    type: AccessType
    space: Space
    offset: U64  # In the block's shared memory, or in the region of the TLB's entry.
    tlb_index: U64 | None
    writes: Bool  # A compare-and-swap may not.
    slow_path: str  # The label at which to give up, before anything has changed. `on_access` then follows.
    is_unchanged: Callable[[], Bool] = lambda: Bool(False)  # For a plain store: whether memory holds its values.


class VectorRun(NamedTuple):
    """Weak accesses of 16 bytes each, by one instruction and block to one array. The launch's `access` is one."""

    launch: Launch
    threads: Items[U64]  # Their numbers.
    addresses: Items[U64]
    operations: Items[U64]  # If they are asynchronous.
    start: U64
    stop: U64

    @property
    def first_thread(self) -> Thread:
        return self.launch.thread(self.threads[self.start])


class Instrumentation:
    """The native half of a `Plugin`."""

    state_bytes = 0  # The size of its state for each launch, which starts as zeros.
    exports: Sequence[Function[Any]] = ()  # Its functions that Python or a kernel's code calls.
    services: Sequence[type] = ()  # Its own subclasses of the services that helpers ask for.
    finds_races = False  # Its inline checks abort vector code in which two lanes touch one cell.
    is_strict = False  # No exemption applies.
    needs_lockstep = False  # Lanes must reconverge at every basic block and access, and no access is inlined.
    frees_threads = False  # It exempts some threads from that as they run: see `is_free`. Accesses are inlined again.
    runs_plain_build = False  # It measures what an unguarded launch runs: see `Binary.plain`.
    keeps_block_in_step = False  # A whole block runs its lowest position first, as the lanes of a warp always do.

    @classmethod
    def state_of(cls, launch: Launch) -> U64:
        return U64(launch) + cls.state_offset(instrumentation())

    @classmethod
    def state_offset(cls, plugins: Sequence["Instrumentation"]) -> int:
        """The plugins' states follow the launch's own."""
        return state_end(plugins[: [isinstance(plugin, cls) for plugin in plugins].index(True)])

    # For a kernel's own code.

    def rewrite(self, routine: Routine) -> None:
        """May change the routine's instructions. Of the analyses, only provenance has been run by then."""

    def before_instruction(self, step: Step, address: U64 | None) -> None:
        """`address` is the generic one of a load or a store."""

    def is_free(self, thread: Thread) -> Bool:
        """With `frees_threads`: says whether the thread may go on without the other lanes of its warp."""
        return Bool(False)

    def after_helper(self, step: Step) -> None:
        pass

    def has_cells_for(self, step: Step) -> bool:
        """Says whether its inline check of this access to shared memory looks at a shadow."""
        return False

    def on_inline_access(self, access: InlineAccess) -> None:
        pass

    def on_quiet_read(self, access: InlineAccess) -> None:
        """In place of `on_inline_access`, for a read within its TLB entry's `quiet_limits`."""

    # For the runtime library.

    def on_block_start(self, block: Block) -> None:
        pass

    def on_block_switch(self, block: Block) -> None:
        """The accesses that follow are this block's."""

    def on_cluster_end(self, first: Block) -> None:
        pass

    def on_group_start(self, warp: Warp, position: U32) -> None:
        """The warp's active lanes are about to run."""

    def on_group_end(self, warp: Warp, position: U32) -> None:
        pass

    def on_block_step(self, block: Block) -> None:
        """With `keeps_block_in_step`: all its threads at one position have run. This may set `is_paused`."""

    def on_translation(self, launch: Launch, tlb_index: U64, region: BoundedArray) -> None:
        """To be told of the region's reads, a plugin must call the entry's `end_quiet_reads`."""

    def on_access(self, thread: Thread) -> None:
        """Comes before the memory changes."""

    def on_vectors(self, run: VectorRun) -> U64:
        """Stands in for `on_access` and `on_write` as far as it can, and returns the first index that needs them.

        Only the plugin that `finds_races` may change anything here, since it is asked last.
        """
        is_silent = all(getattr(type(self), name) is vars(Instrumentation)[name] for name in ("on_access", "on_write"))
        return run.stop if is_silent else run.start

    def on_write(self, thread: Thread) -> None:
        """The access's data is about to go into memory. That of an asynchronous copy does so when it completes."""

    def on_fence(self, thread: Thread, fence: U32) -> None:
        """`fence` is a `Fence`."""

    def on_warp_exchange(self, warp: Warp) -> None:
        """The lanes of `warp.participants` have shuffled or voted."""

    def on_warp_barrier(self, warp: Warp) -> None:
        pass

    def on_barrier_arrival(self, warp: Warp, number: U32) -> None:
        """Some of its lanes have arrived, and will not wait."""

    def on_barrier(self, block: Block, number: U32, is_whole: Bool) -> None:
        """Each warp's `participants` and `waiting` say who took part. If `is_whole`, every live thread waited."""

    def on_cluster_arrival(self, thread: Thread) -> None:
        pass

    def on_cluster_departure(self, thread: Thread) -> None:
        pass


def state_end(plugins: Sequence[Instrumentation]) -> int:
    return Launch.stride + sum(round_up(plugin.state_bytes, 8) for plugin in plugins)


def instrumentation() -> Sequence[Instrumentation]:
    """Returns the plugins whose hooks go into the module that is being written."""
    return current_body().module.options
