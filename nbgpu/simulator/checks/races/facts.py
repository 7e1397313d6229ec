"""What the race checker can tell of a kernel before it runs."""

from typing import NamedTuple

from nbgpu.ptx.analysis.provenance import UNKNOWN, Root
from nbgpu.ptx.opcode import Effect
from nbgpu.ptx.program import argument_offsets
from nbgpu.ptx.syntax import Immediate, Instruction
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.analysis.routine import Routine
from nbgpu.simulator.checks.races.loads import is_block_barrier
from nbgpu.simulator.checks.races.records import NOT_WRITTEN, PC_SHIFT
from nbgpu.simulator.checks.races.volatile import is_data
from nbgpu.simulator.state.records import ALL_LANES

WIDEST_CELL_SHIFT = 4
# How many bytes at a time the instructions write whose opcode does not say so.
UNIT_BYTES = {"stmatrix": 16, "wmma.store": 16, "st.bulk": 8, "tcgen05.commit": 8}
# Beside its tile, a bulk copy writes an mbarrier. The mbarrier's `init` already makes the cells that narrow.
BULK = ("cp.async.bulk", "cp.reduce.async.bulk", "tensormap", "clusterlaunchcontrol")
REACH_SHARED_MEMORY = (*BULK, "wgmma", "tcgen05", "mapa")  # From outside the block's own threads.
MOVE_TILES = ("ldmatrix", "wmma.load", "wgmma", "tcgen05")
SIMPLE_ACCESSES = ("ld", "st", "atom", "red")
OWN_SCOPES = ("mbarrier", "barrier")


class Targets(NamedTuple):
    """The roots through which an access may reach global memory."""

    argument_offsets: tuple[int, ...]
    variables: tuple[str, ...]
    may_be_scratch: bool  # The pointer may lead to shared or local memory instead.
    are_all_known: bool


class KernelFacts:
    """The cell widths and the kinds of synchronization of one kernel.

    A storage's cells are as wide as its narrowest write. A `shift` is the base-2 logarithm of that width.
    """

    def __init__(self, kernel: LinkedKernel) -> None:
        self.shared_cell_shift = WIDEST_CELL_SHIFT
        self.epoch_shift = PC_SHIFT + kernel.pc_count.bit_length()
        self.stores: dict[Targets, int] = {}
        self._shifts: dict[Root, int] = {}
        for routine in kernel.routines.values():
            for instruction in (item for item in routine.instructions if item.decoded.does(Effect.WRITES)):
                self._note_write(kernel, routine, instruction)
        opcodes = [instruction.decoded for instruction in kernel.instructions]
        self.has_warp_barriers = any(map(_may_order_a_warp, kernel.instructions))
        # With only barriers of whole warps and blocks, two reads of a cell can stand for all.
        self.is_hierarchical = not any(map(_may_order_some_threads, kernel.instructions))
        self.has_private_shared_memory = not any(
            item.opcode.startswith(REACH_SHARED_MEMORY) or "cluster" in item.opcode for item in kernel.instructions
        )
        self.has_narrow_acquires = any(item.scope == "cta" and not item.name.startswith(OWN_SCOPES) for item in opcodes)
        moves_tiles = any(item.name.startswith(MOVE_TILES) for item in opcodes)
        self.has_granules = moves_tiles and self.shared_cell_shift < WIDEST_CELL_SHIFT
        self.has_volatile_data = any(map(is_data, kernel.instructions))
        self.has_strong_accesses = any(item.order != "weak" or item.does(Effect.ATOMIC) for item in opcodes)
        # Strong accesses race only with plain ones, or for their scope. Empty unless the kernel has some.
        self.plain_accesses = {
            _targets(kernel, routine, item)
            for routine in (kernel.routines.values() if self.has_strong_accesses else ())
            for item in routine.instructions
            if _may_race_with_strong(item)
        }

    def likely_cell_shift(self, routine: Routine, access: Instruction) -> int | None:
        """Guesses the cell shift for an access to global memory, from the stores through the same pointer."""
        roots = routine.provenance.of(access.address)
        shifts = [self._shifts[root] for root in roots if root in self._shifts]
        return min([*shifts, self._shifts.get(UNKNOWN, NOT_WRITTEN)]) if shifts else None

    def _note_write(self, kernel: LinkedKernel, routine: Routine, instruction: Instruction) -> None:
        opcode, shift = instruction.decoded, min(_write_bytes(instruction).bit_length() - 1, WIDEST_CELL_SHIFT)
        roots, store = _roots(routine, instruction), _targets(kernel, routine, instruction)
        is_local = bool(roots) and all(root.symbol in routine.spans and not root.is_loaded for root in roots)
        if opcode.space in ("", "shared") and not is_local:
            # One `__shared__ bool` would otherwise make four cells of every float.
            rooms = [kernel.shared.room_around("" if root.is_loaded else root.symbol, 1 << shift) for root in roots]
            self.shared_cell_shift = min(self.shared_cell_shift, min(rooms, default=1 << shift).bit_length() - 1)
        if opcode.space in ("", "global") and not opcode.name.startswith("mbarrier"):
            self.stores[store] = min(self.stores.get(store, NOT_WRITTEN), shift)
            for root in roots:
                self._shifts[root] = min(self._shifts.get(root, NOT_WRITTEN), shift)


def _roots(routine: Routine, access: Instruction) -> set[Root]:
    is_by_map = access.decoded.name.endswith(".tensor")  # A tensor map hides where it leads.
    return set() if is_by_map else routine.provenance.of(access.address)


def _targets(kernel: LinkedKernel, routine: Routine, access: Instruction) -> Targets:
    roots = _roots(routine, access)
    named = {root.symbol for root in roots if not root.is_loaded}
    offsets, variables = argument_offsets(kernel.function, roots), named & kernel.variables.keys()
    scratch = {name for name in named if name in routine.spans or name in kernel.shared.addresses}
    is_simple = access.decoded.name in SIMPLE_ACCESSES  # A copy has a second address.
    are_all_known = is_simple and len(offsets) + len(variables) + len(scratch) >= len(roots) > 0
    return Targets(tuple(sorted(offsets)), tuple(sorted(variables)), bool(scratch), are_all_known)


def _may_race_with_strong(instruction: Instruction) -> bool:
    opcode = instruction.decoded
    if not opcode.does(Effect.READS | Effect.WRITES) or (opcode.spaces and "global" not in opcode.spaces):
        return False
    is_strong = opcode.does(Effect.ATOMIC) or (opcode.order != "weak" and not is_data(instruction))
    return not is_strong or opcode.scope == "cta" or opcode.name not in SIMPLE_ACCESSES


def _write_bytes(instruction: Instruction) -> int:
    opcode = instruction.decoded
    if opcode.name == "cp.async" and isinstance(size := instruction.operands[2], Immediate):
        return int(size.value)
    return 16 if opcode.name.startswith(BULK) else UNIT_BYTES.get(opcode.name) or opcode.width or 1


def _may_order_a_warp(instruction: Instruction) -> bool:
    opcode = instruction.decoded
    is_by_helper = opcode.does(Effect.COLLECTIVE) and opcode.does(Effect.READS | Effect.WRITES | Effect.OTHER)
    return (
        opcode.name == "barrier.warp"
        or is_by_helper
        or (opcode.name == "barrier" and _may_order_some_threads(instruction))
    )


def _may_order_some_threads(instruction: Instruction) -> bool:
    opcode, operands = instruction.decoded, instruction.operands
    if opcode.name == "barrier.warp":
        return not isinstance(operands[0], Immediate) or operands[0].value not in (-1, ALL_LANES)
    if opcode.name == "barrier":
        return not is_block_barrier(instruction)
    is_release = opcode.order in ("release", "acq_rel") or opcode.name.startswith(("mbarrier", "barrier.cluster"))
    return is_release or opcode.does(Effect.FENCE)
