"""`cp.async`: a thread's copy from global to shared memory. It ends only at its wait, so a missing one shows."""

from nbgpu.native import U32, U64, Function, select
from nbgpu.ptx.syntax import Register
from nbgpu.simulator.codegen.accesses import await_page
from nbgpu.simulator.codegen.emitter import Emitter
from nbgpu.simulator.codegen.table import Unknown, address_operand, constant, emitted
from nbgpu.simulator.engine.group import MemoryOperation
from nbgpu.simulator.memory.async_copies import ALL_GROUPS, await_copies, commit_copies, start_copy
from nbgpu.simulator.state.access import Mode
from nbgpu.simulator.state.poison import Use
from nbgpu.sizes import WORD_BYTES


def _word(mode: Mode, width: int, limit: int) -> int:
    return MemoryOperation(None, mode, width, WORD_BYTES, limit).type.word


def _reading(emitter: Emitter, width: int, is_cut: bool) -> U64:
    """Returns the type of the read, or zero for none. The fourth operand is a number of bytes, or says to read none."""

    def for_size(size: U32) -> U64:
        word = U64(0)
        for limit in range(1, width + 1):
            word = select(size >= limit, U64(_word(Mode.READS, width, limit)), word)
        return word

    whole = U64(_word(Mode.READS, width, width))
    if not is_cut:
        return whole
    if isinstance(operand := emitter.operands[3], Register) and operand.type == "pred":
        return select(emitter.demand(operand, "pred", Use.SIZES_A_COPY), 0, whole)
    return Function(f"cp.async/{width}", [U32], U64, for_size)(emitter.demand(operand, "u32", Use.SIZES_A_COPY))


@emitted(r"cp\.async\.c[ag]\.shared(?:::cta)?\.global(\.L2::cache_hint)?(?:\.L2::\d+B)?")
def copy(emitter: Emitter, has_policy: str) -> None:
    destination, source = map(address_operand, emitter.operands[:2])
    width, is_cut = constant(emitter.operands[2]), len(emitter.operands) - bool(has_policy) > 3
    if width not in (4, 8, 16):
        raise Unknown
    if emitter.is_lockstep:
        await_page(emitter, emitter.address(source, "global"), _reading(emitter, width, is_cut))
    to, start = emitter.address(destination, "shared"), emitter.address(source, "global")
    writing, reading = _word(Mode.WRITES, width, width), _reading(emitter, width, is_cut)
    emitter.end_unless(start_copy(emitter.thread, emitter.pc, to, writing, start, reading))


@emitted(r"cp\.async\.commit_group")
def commit(emitter: Emitter) -> None:
    commit_copies(emitter.thread)


@emitted(r"cp\.async\.wait_(group|all)")
def wait(emitter: Emitter, which: str) -> None:
    await_copies(emitter.thread, constant(emitter.operands[0]) if which == "group" else ALL_GROUPS)
