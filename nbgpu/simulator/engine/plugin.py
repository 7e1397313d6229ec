"""The two extension points of a launch: a `Plugin` observes it, and a `Service` holds the state of some helpers."""

from collections.abc import Sequence
from typing import Self

from nbgpu.dtypes import Array
from nbgpu.faults import Fault
from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.reports import Party
from nbgpu.simulator.state.instrumentation import Instrumentation


class Plugin(Instrumentation):
    """A checker or a profiler. An instance follows one launch."""

    shares_library_of: type["Plugin"] | None = None  # Another plugin whose hooks differ only in a kernel's own code.
    is_brief = False  # Its launches are too short to repay optimizing the kernel, or the runtime library.
    fuel = 1 << 21  # How many thread instructions may run between two calls of `inspect`.

    @classmethod
    def emitter(cls) -> Self:
        """Returns an instance for the native hooks alone, which depend on no launch."""
        return cls.__new__(cls)

    def start(self, machine: Machine) -> None:
        pass

    def inspect(self, machine: Machine) -> None:
        """Comes whenever native code has run. It may raise a `Fault`."""

    def on_abort(self, machine: Machine) -> None:
        """A fault is about to end the launch, with some threads still under way."""

    def finish(self, machine: Machine) -> None:
        """All threads have ended, and none with a fault."""

    def on_matrix_product(self, machine: Machine, pc: int, threads: Array, kind: str, flops: int) -> None:
        """Each thread starts a product whose opcode does not tell its size. `kind` is the inputs' type."""

    def on_sums(
        self, machine: Machine, pc: int, threads: Array, operands: Sequence[Array], sums: Array, kind: str
    ) -> None:
        """A `wgmma` or a `tcgen05.mma` has its result: the bytes of numbers of `kind`, as many for each thread."""


def plugins_of(machine: Machine) -> list[Plugin]:
    return [plugin for plugin in machine.plugins if isinstance(plugin, Plugin)]


class Service:
    """What some helpers remember between instructions. `Machine.service` makes it when it is first needed."""

    remembers_blocks = True
    parks_threads = False  # Then its diagnosis comes first.

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def retire(self, slots: Array) -> None:
        """The blocks in these slots have ended, and others may take their place."""

    def on_polling_round(self) -> None:
        """Every thread that can run has gone round its loop once more."""

    def wake_parked(self) -> bool:
        """Nothing else can happen. Returns whether it has let some thread go on."""
        return False

    def diagnose(self, slot: int, others: list[Party]) -> Fault | None:
        """Explains a deadlock, if it can. `others` are the threads of that block which wait at a barrier."""
        return None

    def suspects(self) -> list[Party]:
        """Returns threads that may have caused a deadlock."""
        return []
