"""The pointers that have a TLB entry to themselves, so that their accesses need not look for it."""

from typing import NamedTuple

from nbgpu.ptx.analysis.provenance import UNKNOWN, Root
from nbgpu.ptx.opcode import Effect
from nbgpu.ptx.syntax import Address
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.analysis.routine import Routine
from nbgpu.simulator.state.records import HASHED_TLB_ENTRIES, TLB_ENTRIES

OWN_SPACES = ("shared", "local", "param")  # These need no TLB.


class TlbPointer(NamedTuple):
    """A root of addresses, such as a kernel's parameter, and its entry in the TLB."""

    tlb_index: int
    is_written: bool


def sole_root(routine: Routine, operand: Address | None) -> Root:
    roots = routine.provenance.of(operand)
    return min(roots) if len(roots) == 1 else UNKNOWN


def pointers_of(kernel: LinkedKernel) -> dict[Root, TlbPointer]:
    is_written: dict[Root, bool] = {}
    for routine in kernel.routines.values():
        for instruction in (item for item in routine.instructions if item.decoded.space not in OWN_SPACES):
            if (root := sole_root(routine, instruction.address)) != UNKNOWN:
                is_written[root] = is_written.get(root, False) or instruction.decoded.does(Effect.WRITES)
    indices = range(HASHED_TLB_ENTRIES, TLB_ENTRIES)
    return {root: TlbPointer(index, writes) for index, (root, writes) in zip(indices, is_written.items())}
