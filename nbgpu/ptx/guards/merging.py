"""Gives neighboring accesses one test and one branch, so that the assembler can still overlap their loads.

Accesses at constant distances from one register are all inside an array if the span from the first to the last is. Only
a thread that fails the test checks them one by one, to learn which is bad.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from nbgpu.ptx.analysis.dominators import FlowGraph
from nbgpu.ptx.guards.accesses import ORDINARY
from nbgpu.ptx.guards.checks import Checks, below_limit, inside_axes, limit_in, offset_in
from nbgpu.ptx.guards.layout import GuardedArray
from nbgpu.ptx.guards.notes import Notes
from nbgpu.ptx.guards.spelling import is_narrow, load_address, opposite, spell
from nbgpu.ptx.guards.survey import AccessGuard, Guards, IndexGuard
from nbgpu.ptx.syntax import Address, Body, Instruction, Register, Symbol, registers_in

PASSIVE = ("ld", "nbgpu")  # Without guards of their own, these do not end a batch.


class SimpleAccess(NamedTuple):
    """An access whose guard can be merged or hoisted. `guard` is its instruction's predicate."""

    position: int  # The index of its instruction.
    access: AccessGuard
    guard: Register | None


class Span(NamedTuple):
    """Bytes that a thread touches at constant distances from one address. All are equally aligned."""

    address: Address
    needed: range  # From that address.
    width: int
    space: str
    array: GuardedArray
    guard: Register | None


def simple_access_at(body: Body, guards: Guards, index: int) -> SimpleAccess | None:
    """Returns the instruction's access, if it is an ordinary one to a single array."""
    instruction = body.instructions[index]
    match guards.get(index):
        case [AccessGuard(memory, [_], False, _, False) as access] if (
            instruction.decoded.name in ORDINARY and memory.space != "param"
        ):
            return SimpleAccess(index, access, instruction.guard)
    return None


def batches(body: Body, flow: FlowGraph, guards: Guards, indices: range) -> Iterator[list[SimpleAccess]]:
    """Yields the runs of accesses whose guards can all go before the first."""
    batch: list[SimpleAccess] = []
    written: set[str] = set()
    for index in indices:
        instruction, member = body.instructions[index], simple_access_at(body, guards, index)
        is_passive = member or _is_passive(body, guards, index)
        if batch and not (is_passive and flow.block_of[index] == flow.block_of[batch[0].position]):
            yield batch
            batch = []
        if batch and member and not _can_join(batch[-1], member, instruction, written):
            yield batch
            batch = []
        if member:
            written = written if batch else set()
            batch.append(member)
        written.update(instruction.writes)
    if batch:
        yield batch


def postponed_checks(
    body: Body, flow: FlowGraph, guards: Guards, indices: range, batch_starts: Container[int]
) -> dict[int, list[IndexGuard]]:
    """Moves each check of a tensor's indices down to the next batch, or else to the last such check that it can reach.

    Only loads that are known to be safe lie between the two places, and with no branch among them they overlap.
    """
    found: dict[int, list[IndexGuard]] = {}  # By place. Where a check has left, the list is empty.
    last, written = None, set[str]()
    for index in reversed(indices):
        instruction = body.instructions[index]
        if last is not None and flow.block_of[index] != flow.block_of[last]:
            last = None
        if checks := [item for item in guards.get(index, ()) if isinstance(item, IndexGuard)]:
            if last is None or not written.isdisjoint(instruction.reads):
                last, written = index, set()
            found[index] = []
            found.setdefault(last, [])[:0] = checks
        elif not _is_passive(body, guards, index):
            last, written = index if index in batch_starts else None, set()
        written.update(instruction.writes)
    return found


def _is_passive(body: Body, guards: Guards, index: int) -> bool:
    instruction = body.instructions[index]
    return index not in guards and (instruction.decoded.is_pure or instruction.family in PASSIVE)


def _can_join(last: SimpleAccess, member: SimpleAccess, instruction: Instruction, written: set[str]) -> bool:
    base = member.access.memory.address.base
    names = [*registers_in(base), *registers_in(instruction.guard), member.access.arrays[0].symbol]
    is_available = written.isdisjoint(names) and not any("@" in name for name in names)  # Those are of inner scopes.
    # Other threads may rely on a store, so a later access to something else must not prevent it.
    return is_available and (last.access.memory.verb == "reads" or last.access.memory.address.base == base)


def spans_of(members: Iterable[SimpleAccess]) -> list[Span]:
    """The members must see the same value in any register that they share."""
    spans: dict[object, Span] = {}
    for _, (memory, (array,), *_), guard in members:
        base, offset, _ = memory.address
        phase = offset % memory.width
        first, end = offset - phase + memory.needed.start, offset - phase + memory.needed.stop
        span = Span(Address(base, phase), range(0), memory.width, memory.space, array, guard)
        if other := spans.get(span):
            first, end = min(first, other.needed.start), max(end, other.needed.stop)
        spans[span] = span._replace(needed=range(first, end))
    return list(spans.values())


def span_test(span: Span) -> str:
    """Clears `%g_ok` unless the span is inside its array. Leaves its offset in `%g_offset`, below `%g_limit`."""
    return (
        f"{load_address(span.address, span.space)}{offset_in(span.array, span.space)}"
        f"add.s64 %g_offset, %g_offset, {span.needed.start}; {limit_in(span.array, len(span.needed))}"
        f"{below_limit('%g_offset', '%g_ok')}cvt.u32.u64 %g_low, %g_address; {aligned(span.width)}"
    )


def aligned(width: int) -> str:
    return f"and.b32 %g_low, %g_low, {width - 1}; setp.eq.and.u32 %g_ok, %g_low, 0, %g_ok;\n"


def merged_guard(indexings: Sequence[IndexGuard], batch: list[SimpleAccess], checks: Checks, notes: Notes) -> str:
    """`indexings` are the checks of tensors' indices that come just before the batch."""
    code, done = ["mov.pred %g_ok, 1;\n", *(inside_axes(item.check, "%g_ok") for item in indexings)], notes.label()
    for span in spans_of(batch):
        test = _narrow_test(span) if span.space == "shared" and is_narrow(span.address.base) else span_test(span)
        if span.guard:
            test = f"mov.pred %g_test, %g_ok; {test}@{opposite(span.guard)} mov.pred %g_ok, %g_test;\n"
        code.append(test)
    code += [f"@%g_ok bra {done};\n", *map(checks.indexing, indexings)]
    is_exact = not any(checks.crosses_blocks(member.access.arrays[0]) for member in batch)
    for member in batch:
        if is_exact and member is batch[-1]:
            code.append(checks.failure(member.access))
        elif member.guard:
            skip = notes.label()
            code.append(f"@{opposite(member.guard)} bra {skip};\n{checks.access(member.access)}{skip}:\n")
        else:
            code.append(checks.access(member.access))
    return f"{''.join(code)}{done}:\n"


def _narrow_test(span: Span) -> str:
    """The same test in 32 bits, which takes half the instructions."""
    return (
        f"{limit_in(span.array, len(span.needed))}cvt.u32.u64 %g_site, %g_limit; max.s32 %g_site, %g_site, 0;\n"
        f"add.s32 %g_low, {spell(span.address.base)}, {span.address.offset};\n"
        f"mov.u32 %g_word, {spell(Symbol(span.array.symbol))}; sub.s32 %g_word, %g_low, %g_word;\n"
        f"add.s32 %g_word, %g_word, {span.needed.start}; setp.lt.and.u32 %g_ok, %g_word, %g_site, %g_ok;\n"
        f"{aligned(span.width)}"
    )
