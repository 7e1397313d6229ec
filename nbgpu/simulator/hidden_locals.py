"""Finds the bugs in local variables that the optimizer folds away, by running one block of a `-G` build.

`float sum; for (int i = 0; i < 4; i++) sum += x[i];` becomes a NaN plus three loads, and a store past the end of a
small array vanishes. The block runs on a private copy of memory. Whatever else it meets is left to the launch itself.
"""

import numpy as np

from nbgpu.faults import Names, Place, Site
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.analysis.routine import Routine
from nbgpu.simulator.checks.uninitialized import UninitializedUse
from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.engine.plugin import Plugin
from nbgpu.simulator.libc.output import Silence
from nbgpu.simulator.memory.translation import PagerCallback
from nbgpu.simulator.state.access import TranslationStatus
from nbgpu.simulator.state.events import EventKind
from nbgpu.simulator.state.poison import PoisonCause
from nbgpu.simulator.streams.recorder import ShadowKeeper

MOST_WARP_STEPS = 200_000


class NothingHidden(Exception):
    """Ends the unoptimized block, which has found no bug in a local variable."""


class HiddenLocals(Plugin):
    """Ends its launch with `NothingHidden`, unless the first fault is about a local variable."""

    shares_library_of, state_bytes = ShadowKeeper, ShadowKeeper.state_bytes
    services = (Silence,)
    has_found = False

    def start(self, machine: Machine) -> None:
        def fill_page(address: int) -> int:
            machine.heap.fill_pages(np.array([address]))
            return TranslationStatus.DONE

        self._pager = PagerCallback(fill_page)
        machine.launch.pager = self._pager.address

    def inspect(self, machine: Machine) -> None:
        launch, held = machine.launch, machine.held_fault
        self._pager.raise_failure()
        if held:
            use = held if isinstance(held, UninitializedUse) else None
            self.has_found = bool(use and _is_sure(use, machine.kernel) and not _may_be_padding(use, machine.names))
        elif launch.fault_count:
            is_access = launch.fault.kind == EventKind.BAD_ACCESS
            place = machine.place(launch.fault.pc, "reads", launch.fault.value) if is_access else None
            self.has_found = place is not None and place.extent.space == "local"
        if not self.has_found and (launch.fault_count or held or launch.warp_steps > MOST_WARP_STEPS):
            raise NothingHidden


def _is_sure(use: UninitializedUse, kernel: LinkedKernel) -> bool:
    """Unoptimized code branches where other code selects, and correct code does that to a value that it then drops."""
    is_in_array = isinstance(use.source, Place) and use.source.extent.space == "local"
    if not is_in_array and use.source is not PoisonCause.UNWRITTEN_VARIABLE:
        return False
    return "branch" not in use.use or any(_tests_unset_value(item, use.use_site) for item in kernel.routines.values())


def _may_be_padding(use: UninitializedUse, names: Names) -> bool:
    """Unoptimized code copies a local struct whole, where other code stores only the members that are set."""
    return use.is_stored_copy and isinstance(use.source, Place) and not names.array(use.source, use.site).is_of_numbers


def _tests_unset_value(routine: Routine, branch: Site) -> bool:
    """Says whether the branch depends on a variable that nothing above it can have written."""
    unset, written = set(routine.maybe_unwritten), set[str]()
    for instruction in routine.instructions:
        is_unset = not unset.isdisjoint(instruction.reads)
        if instruction.line == branch.ptx_line:
            return is_unset
        if not is_unset:
            written.update(instruction.writes)
            unset.difference_update(instruction.writes)
        else:
            unset.update(name for name in instruction.writes if name not in written)
    return False
