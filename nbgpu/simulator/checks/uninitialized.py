"""Reports an uninitialized value when it is used, as MemorySanitizer does, and blames the line that read it."""

from dataclasses import dataclass

from nbgpu import errors
from nbgpu.faults import Fault, Names, Place, Site, Thread, element
from nbgpu.simulator.engine.machine import Machine, PoisonUse, items_of
from nbgpu.simulator.engine.plugin import Plugin
from nbgpu.simulator.state.events import EventKind, LoggedEvent
from nbgpu.simulator.state.poison import COMPUTED, FIRST_ORIGIN, OFFSET_SHIFT, ORIGIN_SHIFT, Origin, PoisonCause, Use

STORED = "is written to global memory"
CURES = {
    "shared": "Shared memory starts out with no values: write it first, and then wait at `__syncthreads()`.",
    "local": "Give the array values where it is declared, as in `float sums[4] = {};`.",
    "global": "A new buffer has no values: fill it with `enqueue_memset`, or make it with `to_device`.",
}
CAUSES = {
    PoisonCause.UNWRITTEN_VARIABLE: (
        "reads a variable that nothing has written",
        "Give it a value where it is declared.",
    ),
    PoisonCause.DIVIDED_BY_ZERO: (
        "divides an integer by zero",
        "Test the divisor first: a GPU would give no sign.",
    ),
    PoisonCause.OUTSIDE_ARRAY: (
        "reads outside an array, and uses the value",
        "`// bounds: ok` waives only a read whose value is dropped.",
    ),
    PoisonCause.SHUFFLED: (
        "shuffles from a lane that is not taking part",
        "Keep all lanes running through the shuffle, with a neutral value in those that have no work.",
    ),
    PoisonCause.UNWRITTEN_TENSOR_MEMORY: (
        "loads tensor memory that nothing has written",
        "A new allocation has no values. Check the lanes and columns, and wait for the MMA's commit before loading.",
    ),
    PoisonCause.UNWRITTEN_SUMS: (
        "adds a product to tensor memory that nothing has written",
        "A new allocation has no values: have the first MMA overwrite it, with `accumulate` (enable-input-d) false.",
    ),
    PoisonCause.UNWRITTEN_OPERAND: (
        "multiplies by tensor memory that nothing has written",
        "Store or copy the operand there first. Scales must be repeated in all four quarters of the lanes.",
    ),
}


@dataclass(eq=False)
class UninitializedUse(Fault):
    """A poisoned value that was read at `site`, and used at `use_site`."""

    site: Site
    source: Place | PoisonCause
    use_site: Site
    use: str
    thread: Thread
    is_stored_copy: bool  # It went to global memory unchanged.

    @property
    def touched(self) -> tuple[Place, Site] | None:
        return (self.source, self.site) if isinstance(self.source, Place) else None

    def may_come_from(self, place: Place, sites: tuple[Site, Site]) -> bool:
        """Says whether a race could be why the value was missing."""
        is_same_array = isinstance(self.source, Place) and self.source.extent.symbol == place.extent.symbol
        return is_same_array and self.site in sites

    def explain(self, names: Names) -> errors.Error:
        if isinstance(self.source, Place):
            headline = f"reads {element(self.source, names.array(self.source, self.site))}, which nothing has written"
            cure = CURES.get(self.source.extent.space, "")
        else:
            headline, cure = CAUSES[self.source]
        lines = [f"{names.kernel} {headline}", *names.quote(self.site), f"In {self.thread}, the value {self.use}"]
        if names.quote(self.use_site) != names.quote(self.site):
            lines += [f"  {text}" for text in names.quote(self.use_site)]
        kind = errors.KernelFault if self.source is PoisonCause.DIVIDED_BY_ZERO else errors.UninitializedRead
        return kind("\n  ".join([*lines, cure]), names.line(self.site))


class UninitializedChecker(Plugin):
    """Native code spreads the poison, and logs its uses. The first is deferred, in case a race explains it."""

    def inspect(self, machine: Machine) -> None:
        held = machine.held_fault
        if not isinstance(held, UninitializedUse) and (machine.launch.events.length or machine.poison_uses):
            use = self._first_use(machine)
            # A quotient with no value, used as an index, is the cause of that thread's race and not its effect.
            if not held or (use and use.source is PoisonCause.DIVIDED_BY_ZERO and use.thread == held.culprit):
                machine.held_fault = use
        if isinstance(machine.held_fault, UninitializedUse) and machine.held_fault.site in machine.tolerated_sites:
            # The read only came before the write that it races with.
            machine.held_fault, machine.poison_uses = None, []
            machine.launch.has_used_poison = 0

    def _first_use(self, machine: Machine) -> UninitializedUse | None:
        uses = []
        for kind, pc, block, thread, poison, detail in items_of(machine.launch.events, LoggedEvent).tolist():
            if kind == EventKind.POISON_USED:
                use = Use(detail).name.lower().replace("_", " ")
                uses.append(PoisonUse(poison, pc, use, machine.thread_name(block, thread)))
            elif kind == EventKind.POISON_STORED and _spoils_a_result(machine, pc, poison, detail):
                uses.append(PoisonUse(poison, pc, STORED, machine.thread_name(block, thread)))
        faults = (_trace(machine, item) for item in uses + machine.poison_uses)
        return max(faults, key=lambda fault: fault.site not in machine.tolerated_sites, default=None)


def _spoils_a_result(machine: Machine, pc: int, poison: int, address: int) -> bool:
    """Copying a struct copies its padding too, so an unchanged copy counts only in an array of numbers."""
    if poison & COMPUTED:
        return True
    place = machine.place(pc, "writes", address)
    array = machine.names.array(place, machine.kernel.locate(pc).site)
    return array.is_of_numbers and not (array.element_bytes == 1 and place.width > 1)


def _trace(machine: Machine, use: PoisonUse) -> UninitializedUse:
    number, offset = use.poison >> ORIGIN_SHIFT, use.poison % COMPUTED >> OFFSET_SHIFT
    source: Place | PoisonCause
    if number < FIRST_ORIGIN:
        pc, source = offset, PoisonCause(number)
    else:
        pc, start = items_of(machine.launch.origins, Origin)[number - FIRST_ORIGIN].item()
        verb = "updates" if machine.kernel.locate(pc).instruction.decoded.name in ("atom", "red") else "reads"
        place = machine.place(pc, verb, start)
        source = place._replace(offset=offset, width=place.element_bytes)
    locate = machine.kernel.locate
    is_stored_copy = use.use == STORED and not use.poison & COMPUTED
    return UninitializedUse(locate(pc).site, source, locate(use.pc).site, use.use, use.thread, is_stored_copy)
