"""The PTX that checks one access exactly, and says what is wrong with it."""

from nbgpu.ptx.guards.accesses import MatrixPieces, MemoryOperand
from nbgpu.ptx.guards.layout import FIND, GuardedArray, GuardSite
from nbgpu.ptx.guards.notes import Notes
from nbgpu.ptx.guards.origins import SPACE_OF
from nbgpu.ptx.guards.spelling import call, load_address, spell
from nbgpu.ptx.guards.survey import AccessGuard, IndexGuard
from nbgpu.ptx.indices import IndexCheck
from nbgpu.ptx.syntax import Register, Symbol
from nbgpu.sizes import WARP_SIZE

REMEMBERED_RANGES = 3
LOOKUP_REGISTERS = f".reg .b64 %g_from<{REMEMBERED_RANGES}>, %g_span<{REMEMBERED_RANGES}>;\n" + "".join(
    f"mov.u64 %g_from{slot}, 0; mov.u64 %g_span{slot}, 0;\n" for slot in range(REMEMBERED_RANGES)
)
# The blocks of a cluster lie 2^24 addresses apart. This takes an offset into another's array to one into our own.
IN_ANY_BLOCK_OF_THE_CLUSTER = """
add.s64 %g_start, %g_offset, 0x800000; shr.s64 %g_start, %g_start, 24;
mov.u32 %g_word, %cluster_ctarank; cvt.u64.u32 %g_limit, %g_word; add.s64 %g_limit, %g_limit, %g_start;
cvt.sat.u32.u64 %g_low, %g_limit; mov.u32 %g_word, %cluster_nctarank; setp.lt.u32 %g_test, %g_low, %g_word;
@%g_test mad.lo.s64 %g_offset, %g_start, -0x1000000, %g_offset;
"""


def offset_in(array: GuardedArray, space: str) -> str:
    """Leaves in `%g_offset` how far `%g_address` is from the array's start. An empty `space` is the generic one."""
    if array.space == "argument":
        return f"sub.s64 %g_offset, %g_address, %g_start_{array.offset};\n"
    name = spell(Symbol(array.symbol))
    code = f"add.u64 %g_start, {name}, {array.offset}; " if name[0] == "%" else f"mov.u64 %g_start, {name}; "
    code += "" if space else f"cvta.{SPACE_OF.get(array.space, array.space)}.u64 %g_start, %g_start; "
    return f"{code}sub.s64 %g_offset, %g_address, %g_start;\n"


def limit_in(array: GuardedArray, reach: int) -> str:
    """Leaves in `%g_limit` the first offset from which `reach` bytes would overrun. It may be negative."""
    if array.space == "argument":
        return f"sub.s64 %g_limit, %g_size_{array.offset}, {reach - 1};\n"
    if array.space == "dynamic":
        return (
            f"mov.u32 %g_word, %dynamic_smem_size; cvt.u64.u32 %g_limit, %g_word;"
            f"sub.s64 %g_limit, %g_limit, {reach - 1};\n"
        )
    return f"mov.u64 %g_limit, {array.size_bytes - reach + 1};\n"


def below_limit(offset: str, result: str) -> str:
    """Sets `result` if `%g_ok` is set, and the offset is from zero up to `%g_limit`."""
    return f"setp.lt.and.s64 {result}, {offset}, %g_limit, %g_ok; setp.ge.and.s64 {result}, {offset}, 0, {result};\n"


def inside_axes(check: IndexCheck, result: str) -> str:
    """Clears `result` unless each index is inside its axis. Unsigned comparisons catch a negative one too."""
    axes = zip(map(spell, check.indices), map(spell, check.extents))
    return "".join(f"setp.lt.and.u64 {result}, {index}, {extent}, {result};" for index, extent in axes)


class Checks:
    """Writes the exact guard of one access, and the code that notes its fault."""

    def __init__(self, notes: Notes, maps_shared: bool) -> None:
        """A program that `maps_shared` may reach the shared memory of other blocks."""
        self._notes, self._maps_shared = notes, maps_shared

    def crosses_blocks(self, array: GuardedArray) -> bool:
        return self._maps_shared and SPACE_OF.get(array.space, array.space) == "shared"

    def access(self, access: AccessGuard) -> str:
        done = self._notes.label()
        return f"{self._pass_if_good(access, done)}{self._blame(access)}{done}:\n"

    def waived(self, access: AccessGuard, skip: str) -> str:
        """An aligned load that has either end in an array stays within one page, so it is safe."""
        done, needed = self._notes.label(), access.memory.needed
        ends = (access._replace(memory=access.memory._replace(needed=end)) for end in (needed[:1], needed[-1:]))
        tests = "".join(self._pass_if_good(end, done) for end in ends)
        return f"{tests}@%g_ok bra {skip};\n{self._blame(access)}{done}:\n"

    def _pass_if_good(self, access: AccessGuard, done: str) -> str:
        """Jumps to `done` if the access is good. Otherwise `%g_ok` says whether it is aligned."""
        memory = access.memory
        code = [_pass_if_inactive(memory, done), _locate(memory)]
        code.append(f"cvt.u32.u64 %g_low, %g_address; and.b32 %g_low, %g_low, {memory.width - 1};\n")
        code.append("setp.eq.u32 %g_ok, %g_low, 0;\n")
        for array in access.arrays:
            code += [self._offset_in(array, memory), limit_in(array, len(memory.needed)), _pass_if_inside(memory, done)]
        if access.may_be_elsewhere:
            code.append(_look_up(memory, done))
        return "".join(code)

    def failure(self, access: AccessGuard) -> str:
        """For an access that is known to be bad."""
        return _locate(access.memory) + self._blame(access)

    def indexing(self, indexing: IndexGuard) -> str:
        (pointer, indices, extents), site = indexing
        test = f"mov.pred %g_test, 1; {inside_axes(indexing.check, '%g_test')}"
        return self._notes.unless(test, site, spell(pointer), [*map(spell, indices), *map(spell, extents)])

    def in_shared(self, access: AccessGuard) -> str:
        """For a generic address that may lead nowhere else."""
        done, site = self._notes.label(), access.site._replace(array=GuardedArray("shared"))
        test = f"{load_address(access.memory.address, '')}isspacep.shared %g_test, %g_address;"
        return f"{_pass_if_inactive(access.memory, done)}{self._notes.unless(test, site)}{done}:\n"

    def _offset_in(self, array: GuardedArray, memory: MemoryOperand) -> str:
        return offset_in(array, memory.space) + IN_ANY_BLOCK_OF_THE_CLUSTER * self.crosses_blocks(array)

    def _blame(self, access: AccessGuard) -> str:
        """Notes a fault. Of several candidate arrays, the report names the nearest."""
        memory, arrays, site = access.memory, access.arrays, access.site
        if not arrays:
            return self._blame_address(memory, site)
        if len(arrays) == 1:
            return self._offset_in(arrays[0], memory) + self._notes.fail(site._replace(array=arrays[0]), "%g_offset")
        code = ["mov.u64 %g_best, -1;\n"]
        for array in arrays:
            code += [self._offset_in(array, memory), limit_in(array, 1)]
            code.append(
                "sub.s64 %g_limit, %g_offset, %g_limit; not.b64 %g_start, %g_offset;\n"
                "max.s64 %g_limit, %g_limit, %g_start; max.s64 %g_limit, %g_limit, -1; add.s64 %g_limit, %g_limit, 1;\n"
                "setp.lt.u64 %g_test, %g_limit, %g_best; @%g_test mov.u64 %g_best, %g_limit;\n"
                f"@%g_test mov.u64 %g_value, %g_offset; @%g_test {self._notes.pick(site._replace(array=array))}"
            )
        return "".join(code) + self._notes.fail(None, "%g_value")

    def _blame_address(self, memory: MemoryOperand, site: GuardSite) -> str:
        code = self._notes.pick(site)
        for space in () if memory.space == "global" else ("shared", "local"):
            pick = self._notes.pick(site._replace(array=GuardedArray(space)))
            code += f"isspacep.{space} %g_test, %g_best; @%g_test {pick}"
        return code + self._notes.fail(None, "%g_best")


def _pass_if_inactive(memory: MemoryOperand, done: str) -> str:
    """Jumps to `done` if this lane takes no part in the access."""
    code = f"mov.u32 %g_low, %laneid; setp.ge.u32 %g_test, %g_low, {memory.lanes}; @%g_test bra {done};\n"
    code *= memory.lanes < WARP_SIZE
    match memory.unless_zero:
        case Register(_, "pred") as ignores:
            return f"{code}@{spell(ignores)} bra {done};\n"
        case Register() as count:
            return f"{code}setp.eq.u32 %g_test, {spell(count)}, 0; @%g_test bra {done};\n"
    return code


def _locate(memory: MemoryOperand) -> str:
    return load_address(memory.address, memory.space) + (_to_piece(memory.pieces) if memory.pieces else memory.to_end)


def _to_piece(pieces: MatrixPieces) -> str:
    """Moves the address from the start of a matrix to this lane's piece, as `StoredMatrix.place` says."""
    matrix = pieces.matrix
    return f"""{{ .reg .b32 %g_piece, %g_line, %g_byte;
        mov.u32 %g_piece, %laneid; add.u32 %g_piece, %g_piece, {pieces.first_piece};
        div.u32 %g_line, %g_piece, {matrix.band * matrix.across}; rem.u32 %g_byte, %g_piece, {matrix.band};
        mad.lo.u32 %g_line, %g_line, {matrix.band}, %g_byte;
        div.u32 %g_byte, %g_piece, {matrix.band}; rem.u32 %g_byte, %g_byte, {matrix.across};
        mad.wide.u32 %g_address, %g_byte, {matrix.piece_bytes}, %g_address;
        mul.lo.u32 %g_line, %g_line, {matrix.bits}; mul.wide.u32 %g_offset, %g_line, {spell(pieces.stride)};
        shr.u64 %g_offset, %g_offset, 3; add.s64 %g_address, %g_address, %g_offset; }}
    """


def _pass_if_inside(memory: MemoryOperand, done: str) -> str:
    first = f"add.s64 %g_start, %g_offset, {memory.needed.start};\n"
    return f"{first}{below_limit('%g_start', '%g_test')}@%g_test bra {done};\n"


def _look_up(memory: MemoryOperand, done: str) -> str:
    """Tries the range that this register was last found in, and then searches. Leaves the address in `%g_best`."""
    slot = sum(spell(memory.address.base).encode()) % REMEMBERED_RANGES
    start, size = f"%g_from{slot}", f"%g_span{slot}"
    is_global = memory.space == "global"
    generic = f"{f'cvta.{memory.space}' if memory.space and not is_global else 'mov'}.u64 %g_best, %g_address;\n"
    inside = f"sub.s64 %g_offset, %g_best, {start}; sub.s64 %g_limit, {size}, {len(memory.needed) - 1};\n"
    inside += _pass_if_inside(memory, done)
    search = call(FIND, ["%g_start", "%g_launch", "0" if is_global else "%g_stack_top"], [start, size])
    return f"{generic}{inside}add.s64 %g_start, %g_best, {memory.needed.start}; {search}{inside}"
