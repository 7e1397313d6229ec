"""Where a kernel's shared arrays lie."""

from collections.abc import Sequence
from typing import NamedTuple

from nbgpu.ptx.analysis.def_use import writers_of
from nbgpu.ptx.program import Function
from nbgpu.ptx.syntax import Immediate, Instruction, Register, Symbol, Variable
from nbgpu.simulator import addresses
from nbgpu.simulator.addresses import RESERVED_SHARED_BYTES, RESERVED_SHARED_TAG, SHARED_TAG_SHIFT
from nbgpu.sizes import round_up

DYNAMIC_TAG = 0
TAKE_DESCRIPTORS = ("wgmma.mma_async", "tcgen05.mma", "tcgen05.cp")
HIGH_BITS = (1 << 29) - (1 << SHARED_TAG_SHIFT)


class SharedArray(NamedTuple):
    """A `__shared__` array. `start` is its offset in the block's shared memory."""

    symbol: str
    start: int
    size_bytes: int


class SharedLayout:
    """An address is the array's true offset, which keeps its banks and alignment, under a tag that gives it bounds."""

    def __init__(self, variables: list[Variable], functions: Sequence[Function], uses_reserved: bool) -> None:
        self.addresses: dict[str, int] = {}
        self._static: dict[int, SharedArray] = {}
        end = RESERVED_SHARED_BYTES
        for count, variable in enumerate(item for item in variables if not item.is_external):
            start, tag = round_up(end, variable.alignment), min(count + 1, RESERVED_SHARED_TAG - 1)
            end = start + variable.size_bytes
            self.addresses[variable.name] = (tag << SHARED_TAG_SHIFT) + start
            if tag in self._static:  # Out of tags: the last arrays share their bounds.
                self._static[tag] = SharedArray("", self._static[tag].start, end - self._static[tag].start)
            else:
                self._static[tag] = SharedArray(variable.name, start, variable.size_bytes)
        dynamic = [item for item in variables if item.is_external]
        self.dynamic_start = round_up(end, max([16, *(item.alignment for item in dynamic)]))
        self._dynamic_symbol = dynamic[0].name if dynamic else ""
        self.addresses |= {item.name: self.dynamic_start for item in dynamic}
        self.first_byte = 0 if uses_reserved else RESERVED_SHARED_BYTES
        self._has_tags = not any(map(_has_unmasked_descriptor, functions))
        if not self._has_tags:
            self.addresses = {name: at % (1 << SHARED_TAG_SHIFT) for name, at in self.addresses.items()}
        self.own_block = addresses.OWN_BLOCK * any(map(_clears_rank_bit, functions))  # The rank field of its addresses.
        self.addresses = {name: at | self.own_block for name, at in self.addresses.items()}

    def arrays(self, dynamic_bytes: int) -> dict[int, SharedArray]:
        """Returns the arrays of a launch, by tag."""
        arrays = self._static | {DYNAMIC_TAG: SharedArray(self._dynamic_symbol, self.dynamic_start, dynamic_bytes)}
        if not self._has_tags:  # They are all one.
            parts = [item for item in arrays.values() if item.size_bytes] or [arrays[DYNAMIC_TAG]]
            size_bytes = parts[-1].start + parts[-1].size_bytes - parts[0].start
            arrays = {DYNAMIC_TAG: SharedArray(parts[0].symbol if len(parts) == 1 else "", parts[0].start, size_bytes)}
        return arrays if self.first_byte else arrays | {RESERVED_SHARED_TAG: SharedArray("", 0, RESERVED_SHARED_BYTES)}

    def tag_of(self, symbol: str) -> int:
        return self.addresses[symbol] >> SHARED_TAG_SHIFT & RESERVED_SHARED_TAG

    def room_around(self, symbol: str, size_bytes: int) -> int:
        """For a variable of this size: returns the widest aligned word, of up to 8 bytes, that it has to itself."""
        own = self._static.get(self.tag_of(symbol)) if symbol in self.addresses else None
        if not own or (own.symbol, own.size_bytes) != (symbol, size_bytes):
            return size_bytes
        following = min([self.dynamic_start, *(item.start for item in self._static.values() if item.start > own.start)])
        return max(
            size_bytes, *(room * (own.start % room == 0 and own.start + room <= following) for room in (2, 4, 8))
        )

    def static_array(self, tag: int) -> SharedArray | None:
        """Returns the array with this tag, if its size is the same in every launch."""
        return self._static.get(tag)


def _clears_rank_bit(function: Function) -> bool:
    """Says whether it reaches the even block of a pair by clearing the lowest bit of an address's rank.

    The mask is an immediate, or is first moved to a register, as inline PTX has it.
    """
    instructions = function.body.instructions
    operands = {name for item in instructions if item.decoded.name == "and" for name in item.reads}
    return any(
        mask & HIGH_BITS == HIGH_BITS - (1 << addresses.RANK_SHIFT)
        for item in instructions
        if item.decoded.name == "and" or (item.decoded.name == "mov" and operands.intersection(item.writes))
        for mask in _integers(item)
    )


def _has_unmasked_descriptor(function: Function) -> bool:
    """Says whether an address may go into a matrix descriptor with its high bits still on."""
    pending = [
        operand.name
        for instruction in function.body.instructions
        if instruction.decoded.name in TAKE_DESCRIPTORS
        for operand in instruction.operands
        if isinstance(operand, Register) and operand.type.endswith("64")
    ]
    writers = writers_of(function.body.instructions if pending else ())
    while pending:
        for instruction in writers.pop(pending.pop(), ()):
            is_load = instruction.decoded.name == "ld"
            is_argument = function.is_kernel and is_load and instruction.decoded.space == "param"
            if _drops_high_bits(instruction) or is_argument:
                continue
            if is_load or any(isinstance(item, Symbol) and item.name[0] != "%" for item in instruction.operands):
                return True
            pending += instruction.reads
    return False


def _drops_high_bits(instruction: Instruction) -> bool:
    opcode = instruction.decoded
    if opcode.name == "and":
        return any(mask & HIGH_BITS == 0 for mask in _integers(instruction))
    return opcode.name in ("bfe", "setp") or (opcode.name == "cvt" and opcode.types[0] in ("u16", "s16"))


def _integers(instruction: Instruction) -> list[int]:
    return [item.value for item in instruction.operands if isinstance(item, Immediate) and isinstance(item.value, int)]
