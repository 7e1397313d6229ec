"""A kernel's machine code: the runtime library that it calls, and its own routines in each `Tier`."""

import contextlib
import ctypes
import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.faults import Names, NotSimulated
from nbgpu.native import Function, jit
from nbgpu.native.module import IrModule
from nbgpu.ptx import indices
from nbgpu.ptx.program import Program
from nbgpu.simulator import instructions  # noqa: F401  (It fills the table.)
from nbgpu.simulator.analysis.linking import LinkedKernel, Location
from nbgpu.simulator.codegen.emitter import Tier
from nbgpu.simulator.codegen.form import Form, Run
from nbgpu.simulator.codegen.routines import can_vectorize, symbol_of, write_kernel
from nbgpu.simulator.codegen.table import UNEXPECTED, Team, Unknown, helper, missing_feature
from nbgpu.simulator.engine import calls, register_file, scheduler, waits
from nbgpu.simulator.instructions.tensor import fast_paths
from nbgpu.simulator.libc.calls import system_call
from nbgpu.simulator.memory import async_copies, bulk, transfers, translation
from nbgpu.simulator.state import reporting

# What kernels and Python call.
EXPORTS: tuple[Function[Any], ...] = (
    *(scheduler.run, scheduler.wake_spinning, scheduler.next_helper, scheduler.move_threads, scheduler.end_launch),
    *(waits.exchanged, waits.synchronized, waits.synchronize_warps),
    *(waits.fence, waits.fence_all, waits.arrive_at_cluster),
    *(calls.clear_frame, calls.push_frame, calls.enter, calls.leave),
    *(transfers.read, transfers.read_plain, transfers.write, transfers.finish_update, transfers.copy_local),
    *(transfers.is_paged_out, translation.keep_translation),
    *async_copies.EXPORTS,
    *(bulk.transfer_all, bulk.describe_address, register_file.gather, register_file.scatter),
    *(reporting.log_fault, reporting.log_poison_use, *fast_paths.EXPORTS),
)
WITH_FAST_PATHS = ("mma", "wmma.mma", "wmma.load", "wmma.store", "ldmatrix", "stmatrix", "movmatrix")
# A kernel is optimized once so many steps are behind it or to come: some to start, and more for each instruction.
STEPS_TO_START_OPTIMIZING, STEPS_TO_OPTIMIZE_EACH = 1_500_000, 40_000
LARGE_KERNEL = 500  # In instructions. From there on, the time grows faster than the size.
PluginKinds = tuple[type[Any], ...]


class Library(NamedTuple):
    """A compiled runtime library, and the symbols by which kernels call its functions."""

    code: jit.LoadedCode
    imports: dict[str, str]


class Helper(NamedTuple):
    """The Python function that runs one instruction, and the threads that must all be there first."""

    run: Run
    team: Team
    fast_path: tuple[Function[Any], Any, object] | None = None


def _only_reads(location: Location) -> bool:
    routine, instruction = location.routine, location.instruction
    if instruction.opcode == indices.OPCODE:
        return indices.verb_of(instruction, routine.function.body, routine.provenance) == "reads"
    return instruction.decoded.name == "ld"


def _names_of(kinds: PluginKinds) -> str:
    return "+".join(f"{kind.__module__}.{kind.__name__}" for kind in kinds)


@jit.once
def runtime_library(kinds: PluginKinds) -> Library:
    """There is one for each set of plugins, whose hooks are part of it."""
    exports = [*EXPORTS, *(function for kind in kinds for function in kind.exports)]

    def write() -> IrModule:
        module = IrModule({}, [kind.emitter() for kind in kinds])
        for function in exports:
            function.export(module)
        return module

    code = jit.build(("library", _names_of(kinds)), write, is_optimized=not any(kind.is_brief for kind in kinds))
    return Library(code, code.publish(exports, _names_of(kinds)))


class Executable:
    """Owns one kernel's code for one set of plugins, and its helpers, each made when it is first needed."""

    def __init__(self, program: Program, symbol: str, kinds: PluginKinds) -> None:
        self._plugins = [kind.emitter() for kind in kinds]
        libraries: Any = tuple(kind.shares_library_of or kind for kind in kinds)  # mypy takes no class for hashable.
        self.library = runtime_library(libraries)
        self.kernel = LinkedKernel(program, symbol, [plugin.rewrite for plugin in self._plugins])
        digest = hashlib.sha256(program.text.encode(errors="replace")).hexdigest()
        self._key = ("kernel", digest, symbol, _names_of(kinds))
        self._codes: dict[Tier, tuple[jit.LoadedCode, list[int]]] = {}
        self._builds: dict[Tier, Future[jit.LoadedCode]] = {}
        self._helpers: dict[int, Helper] = {}
        self._waived_loads: Array | None = None
        size = len(self.kernel.instructions)
        self._steps_to_optimize = STEPS_TO_START_OPTIMIZING + STEPS_TO_OPTIMIZE_EACH * size * (1 + size // LARGE_KERNEL)
        self.fast_paths = np.zeros(self.kernel.pc_count, np.uint64)
        if not self.kernel.opcode_names.isdisjoint(WITH_FAST_PATHS):
            self._prepare_fast_paths()
        for tier in (Tier.LONG_LOOPS, Tier.OPTIMIZED):
            self._best_tier = tier
            if optimized := jit.cached((*self._key, tier)):
                self._adopt(optimized, tier)
                break

    @property
    def is_optimized(self) -> bool:
        return self._best_tier in self._codes

    def entry_points(self, *, is_optimized: bool) -> Sequence[int]:
        tier = self._best_tier if is_optimized else Tier.UNOPTIMIZED
        if tier in self._builds and tier not in self._codes:
            self._adopt(self._builds[tier].result(), tier)
        elif tier not in self._codes:
            self._adopt(jit.build((*self._key, tier), lambda: self._write(tier)[0], is_optimized=is_optimized), tier)
        return self._codes[tier][1]

    def optimize_in_background(self) -> bool:
        """Starts the build, unless it has started. Says whether it has ended."""
        if (tier := self._best_tier) not in self._builds:
            self._builds[tier] = jit.start_optimizing((*self._key, tier), self._write(tier)[0])
        self._steps_to_optimize = 0
        return self._builds[tier].done()

    def expect_long_loops(self) -> None:
        if can_vectorize(self._plugins):
            self._steps_to_optimize *= not self.is_optimized  # Or it would go back to unoptimized code.
            self._best_tier = Tier.LONG_LOOPS

    def count_steps(self, steps: int) -> None:
        """Many short launches make a kernel as well worth optimizing as one long launch does."""
        self._steps_to_optimize -= steps

    def is_worth_optimizing(self, steps_to_come: int) -> bool:
        return steps_to_come >= self._steps_to_optimize and not any(plugin.is_brief for plugin in self._plugins)

    def waived_loads(self, names: Callable[[], Names]) -> int:
        """Returns the address of a byte for each pc, or null. Machine code is keyed by PTX, which has no comments."""
        if self._waived_loads is None:
            locations = map(self.kernel.locate, range(self.kernel.pc_count)) if names().may_waive("bounds") else ()
            flags = [_only_reads(item) and names().waives(item.site, "bounds") for item in locations]
            self._waived_loads = np.array(flags if any(flags) else (), bool)
        return self._waived_loads.ctypes.data if len(self._waived_loads) else 0

    def helper_at(self, pc: int) -> Helper:
        if pc not in self._helpers:
            location = self.kernel.locate(pc)
            form, instruction = Form(self.kernel, location, self._plugins), location.instruction
            try:
                if found := helper.find(instruction.opcode):
                    self._helpers[pc] = Helper(found[0](form, *found[1]), found[2], form.fast_path)
                elif run := system_call(form):
                    self._helpers[pc] = Helper(run, Team.THREAD)
                else:
                    raise Unknown(self._write(Tier.UNOPTIMIZED)[1][instruction])
            except UNEXPECTED as error:
                raise NotSimulated(location.site, missing_feature(error, instruction.opcode)) from None
        return self._helpers[pc]

    def _prepare_fast_paths(self) -> None:
        """Fast paths must exist from the first launch on, since they change the order in which warps run."""
        for pc in range(self.kernel.pc_count):
            with contextlib.suppress(NotSimulated):
                is_candidate = self.kernel.locate(pc).instruction.decoded.name in WITH_FAST_PATHS
                if is_candidate and (offer := self.helper_at(pc).fast_path):
                    function, plan, _ = offer
                    plan.function = self.library.code.address_of(function.name)
                    self.fast_paths[pc] = ctypes.addressof(plan)

    def _write(self, tier: Tier) -> tuple[IrModule, dict[Any, str]]:
        return write_kernel(self.kernel, self._plugins, self.library.imports, tier)

    def _adopt(self, code: jit.LoadedCode, tier: Tier) -> None:
        entry_points = [code.address_of(symbol_of(number)) for number in range(len(self.kernel.routines))]
        self._codes[tier] = code, entry_points
