"""Emits loads and stores. Optimized code does the common case inline, and calls the runtime library for the rest."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from nbgpu.native import U64, Bool, Function, Integer, Items, Value, Variable, integer_type, load, select, store, when
from nbgpu.native.control import jump, jump_if
from nbgpu.native.module import new_label, place
from nbgpu.ptx.opcode import Effect
from nbgpu.ptx.syntax import Address, Symbol
from nbgpu.simulator import addresses
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.codegen.emitter import Emitter
from nbgpu.simulator.codegen.pointers import OWN_SPACES, TlbPointer, pointers_of, sole_root
from nbgpu.simulator.codegen.special import reads_clock
from nbgpu.simulator.codegen.table import raw
from nbgpu.simulator.memory import transfers
from nbgpu.simulator.memory.translation import is_outside, keep_translation, tlb_index
from nbgpu.simulator.state.access import WIDTHS, AccessType, Mode, Space
from nbgpu.simulator.state.instrumentation import InlineAccess, instrumentation
from nbgpu.simulator.state.records import State
from nbgpu.simulator.vectorizer import hints
from nbgpu.simulator.vectorizer.hints import LanePattern

# Takes an atomic's old elements, and whether they are in global memory. Returns the new, and whether they are written.
Update = Callable[[list[Any], Bool], tuple[list[Value], Bool]]


class _Place(NamedTuple):
    """Where an access falls, once it is known to be in bounds."""

    space: Space
    offset: U64
    data: U64  # Where offset zero would be.
    validity: U64  # The same; or for global memory null, if all is defined.
    tlb_index: U64 | None = None


def begin_access(emitter: Emitter, operand: Address, kind: AccessType) -> U64:
    """Returns the address. It must come before any operand is read, since the thread may be suspended."""
    opcode = emitter.instruction.decoded
    if emitter.is_lockstep:
        await_page(emitter, emitter.address(operand, opcode.space), U64(kind.word))
    if emitter.has_free_threads and (opcode.order == "volatile" or opcode.space in emitter.kernel.spaces_in_lockstep):
        emitter.converge()  # Old code counts on a warp's lanes taking these in step.
    address = emitter.address(operand, opcode.space)
    for plugin in instrumentation():
        plugin.before_instruction(emitter.step, address)
    return address


def await_page(emitter: Emitter, address: U64, kind: U64) -> None:
    """Suspends the thread before an access, for Python to fill the access's page if that is missing."""
    with emitter.unless_free():  # For free threads, the launch's pager fills it.
        emitter.converge(select(transfers.is_paged_out(emitter.thread, address, kind), U64(State.HELPER), State.READY))


def fetch(
    emitter: Emitter, address: U64, kind: AccessType, read: Function[Bool] = transfers.read
) -> list[tuple[Any, U64]]:
    """Returns each element, with its poison, by way of the runtime library."""
    access, element = emitter.launch.access, integer_type(8 * kind.element_bytes)
    emitter.end_unless(read(emitter.thread, address, emitter.pc, kind.word))
    data, poisons = access.data.address, access.poison
    return [(load(element, data + index * kind.element_bytes), poisons[index]) for index in range(kind.count)]


def emit_load(emitter: Emitter, operand: Address, address: U64, kind: AccessType) -> list[tuple[Any, U64]]:
    is_own = emitter.instruction.decoded.space in OWN_SPACES
    if not _can_inline(emitter, operand, kind):
        is_plain = not is_own and Mode.STRONG not in kind.mode
        return fetch(emitter, address, kind, transfers.read_plain if is_plain else transfers.read)
    element, slow_path, end = integer_type(8 * kind.element_bytes), new_label(), new_label()
    results = [(Variable(element), Variable(U64(0))) for _ in range(kind.count)]

    def finish(start: U64) -> None:
        for index, (value, _) in enumerate(results):
            value.value = load(element, start + index * kind.element_bytes)
        jump(end)

    pointer = _pointer(emitter, operand)
    if not is_own and not (pointer and pointer.is_written):
        entry, checked = emitter.launch.tlb[index := _tlb_index(pointer, address)], new_label()
        jump_if((limit := _limit_for(kind, entry.quiet_limits)) == 0, checked, unlikely=pointer is not None)
        offset = _require_inside(address - entry.start, kind, limit, slow_path, has_cells=False)
        hints.streaming(entry.data + offset)
        for plugin in instrumentation() if Mode.UNOBSERVED not in kind.mode else ():
            plugin.on_quiet_read(InlineAccess(emitter.step, kind, Space.GLOBAL, offset, index, Bool(False), slow_path))
        finish(entry.data + offset)
        place(checked)
    for found in _places(emitter, operand, address, kind, slow_path):
        _require_defined(found, kind, slow_path)
        _tell_plugins(emitter, kind, found, Bool(False), slow_path)
        finish(found.data + found.offset)
    place(slow_path)
    for (value, poison), fetched in zip(results, fetch(emitter, address, kind)):
        value.value, poison.value = fetched
    _keep_translation(emitter, operand)
    place(end)
    return [(value.value, poison.value) for value, poison in results]


def emit_update(
    emitter: Emitter, operand: Address, address: U64, kind: AccessType, update: Update, use: int
) -> list[tuple[Any, U64]]:
    """An atomic. Returns what it found. With no `use`, the old value does not go into the new."""
    element, end = integer_type(8 * kind.element_bytes), new_label()
    results = [(Variable(element), Variable(U64(0))) for _ in range(kind.count)]
    if is_inline := _can_inline(emitter, operand, kind):
        slow_path = new_label()
        for found in _places(emitter, operand, address, kind, slow_path):
            _require_defined(found, kind, slow_path)
            held = [Items(element, found.data + found.offset)[index] for index in range(kind.count)]
            news, writes = update(held, Bool(found.space is Space.GLOBAL))
            _tell_plugins(emitter, kind, found, writes, slow_path)
            stored = [select(writes, raw(new), old) for new, old in zip(news, held)]
            _count_change(emitter, found, stored)
            _store_all(found.data + found.offset, stored)
            for (value, _), old in zip(results, held):
                value.value = old
            jump(end)
        place(slow_path)
    olds = fetch(emitter, address, kind)
    news, writes = update([old for old, _ in olds], emitter.launch.access.space == Space.GLOBAL)
    _store_all(emitter.launch.access.data.address, news)
    transfers.finish_update(emitter.thread, writes, use)
    for (value, poison), fetched in zip(results, olds):
        value.value, poison.value = fetched
    if is_inline:
        _keep_translation(emitter, operand)
    place(end)
    return [(value.value, poison.value) for value, poison in results]


def emit_store(
    emitter: Emitter,
    operand: Address,
    address: U64,
    kind: AccessType,
    values: Sequence[Value],
    poisons: Sequence[U64 | None],
) -> None:
    access, present, end = emitter.launch.access, [item for item in poisons if item is not None], new_label()
    any_poison = functools.reduce(operator.or_, present) if present else None
    if is_inline := _can_inline(emitter, operand, kind):
        slow_path = new_label()
        if any_poison is not None:
            jump_if(any_poison != 0, slow_path, unlikely=True)
        for found in _places(emitter, operand, address, kind, slow_path):
            _tell_plugins(emitter, kind, found, Bool(True), slow_path, values)
            if Mode.STRONG in kind.mode:
                _count_change(emitter, found, values)
            _store_all(found.data + found.offset, values)
            with when(found.validity != 0 if found.space is Space.GLOBAL else Bool(True)):
                for piece, offset in _pieces(kind):
                    store(found.validity + found.offset + offset, transfers.all_defined(piece))
            jump(end)
        place(slow_path)
    _store_all(access.data.address, values)
    access.is_poisoned = 0 if any_poison is None else any_poison != 0
    for index, poison in enumerate(poisons if any_poison is not None else ()):
        access.poison[index] = 0 if poison is None else poison
    emitter.end_unless(transfers.write(emitter.thread, address, emitter.pc, kind.word))
    if is_inline:
        _keep_translation(emitter, operand)
    place(end)


def _count_change(emitter: Emitter, found: _Place, values: Sequence[Value]) -> None:
    """A strong write that changes memory is progress, since some thread may be polling there."""
    emitter.launch.changes += U64(~_is_unchanged(found, values))


def _is_unchanged(found: _Place, values: Sequence[Value]) -> Bool:
    olds = (Items(integer_type(value.bits), found.data + found.offset)[index] for index, value in enumerate(values))
    return functools.reduce(operator.and_, (old == raw(value) for old, value in zip(olds, values)), Bool(True))


def _store_all(start: U64, values: Sequence[Value]) -> None:
    for index, value in enumerate(values):
        store(start + index * (value.bits // 8), value)


def _pieces(kind: AccessType) -> list[tuple[type[Integer], int]]:
    """Returns the types and offsets that cover the bytes which count."""
    size = min(kind.width if kind.is_whole else kind.element_bytes, 8)
    offsets = range(0, kind.width, size)
    return [(integer_type(8 * size), offset) for offset in offsets if kind.used >> offset // kind.element_bytes & 1]


def _require_defined(found: _Place, kind: AccessType, slow_path: str) -> None:
    with when(found.validity != 0 if found.space is Space.GLOBAL else Bool(True)):
        for piece, offset in _pieces(kind):
            is_defined = load(piece, found.validity + found.offset + offset) == transfers.all_defined(piece)
            jump_if(~is_defined, slow_path, unlikely=True)


def _limit_for(kind: AccessType, limits: Items[U64]) -> U64:
    return limits[WIDTHS.index(kind.width)]


def _is_outside(offset: U64, kind: AccessType, limit: U64) -> Bool:
    return is_outside(offset, U64(WIDTHS.index(kind.width)), limit)


def _pointer(emitter: Emitter, operand: Address) -> TlbPointer | None:
    is_own = emitter.instruction.decoded.space in OWN_SPACES
    return None if is_own else emitter.kernel.derived(pointers_of).get(sole_root(emitter.routine, operand))


def _tlb_index(pointer: TlbPointer | None, address: U64) -> U64:
    return U64(pointer.tlb_index) if pointer else hints.uniform(tlb_index(address))


def _keep_translation(emitter: Emitter, operand: Address) -> None:
    if pointer := _pointer(emitter, operand):
        keep_translation(emitter.launch, pointer.tlb_index)


def _can_inline(emitter: Emitter, operand: Address, kind: AccessType) -> bool:
    space = emitter.instruction.decoded.space
    if not emitter.inlines_accesses:
        return False
    if Mode.STRONG in kind.mode:
        return Mode.RELEASES not in kind.mode and space != "local" and not emitter.kernel.derived(_times_signals)
    return space not in ("local", "param") or bool(emitter.routine.local_array(operand))


def _times_signals(kernel: LinkedKernel) -> bool:
    """Says whether it can show that the library moves a thread's clock past that of a signal which it reads."""
    opcodes = (item.decoded for item in kernel.instructions if item.decoded.does(Effect.READS))
    return reads_clock(kernel) and any(
        "cas" in item.modifiers or item.name.startswith("mbarrier") or (item.name == "ld" and item.order != "weak")
        for item in opcodes
    )


def _places(emitter: Emitter, operand: Address, address: U64, kind: AccessType, slow_path: str) -> Iterator[_Place]:
    """Yields each place where the access may fall, in a branch of its own. A generic address may have two."""
    space = emitter.instruction.decoded.space
    if Mode.STRONG in kind.mode:  # Lanes may meet in one cell with no race, so their order shows.
        if Mode.ATOMIC in kind.mode and (pointer := _pointer(emitter, operand)):
            entry = emitter.launch.tlb[pointer.tlb_index]
            hints.about_to_miss(address + (entry.data - entry.start))
        hints.scalar_only()
    if not space and emitter.kernel.shared.addresses:
        with when(address >> addresses.WINDOW_BITS == addresses.SHARED):
            yield _locate(emitter, operand, "shared", address, kind, slow_path)
    yield _locate(emitter, operand, space, address, kind, slow_path)


def _locate(emitter: Emitter, operand: Address, space: str, address: U64, kind: AccessType, slow_path: str) -> _Place:
    launch = emitter.launch
    if space in ("local", "param"):
        name = emitter.routine.local_array(operand)
        span, offset = emitter.routine.spans[name], address - emitter.read(Symbol(name), "u64")
        limit = U64(0 if span.start % kind.width else len(span) // kind.width)
        jump_if(_is_outside(offset, kind, limit), slow_path, unlikely=True)
        start = emitter.thread.stack_offset + emitter.frame + span.start
        return _Place(Space.LOCAL, offset, launch.stacks.data + start, launch.stacks.validity + start)
    if space == "shared":
        start, size_bytes, first_byte = _shared_array(emitter, operand, address)
        offset, block = address - start, emitter.thread.block
        limit = select(start.has(kind.width - 1), 0, size_bytes // kind.width)
        has_cells = any(plugin.has_cells_for(emitter.step) for plugin in instrumentation())
        offset = _require_inside(offset, kind, limit, slow_path, has_cells=has_cells)
        return _Place(Space.SHARED, offset + first_byte, block.shared_data, block.shared_validity)
    index = _tlb_index(_pointer(emitter, operand), address)
    entry = launch.tlb[index]
    limit = _limit_for(kind, entry.write_limits if Mode.WRITES in kind.mode else entry.read_limits)
    offset = _require_inside(address - entry.start, kind, limit, slow_path, has_cells=True)
    hints.streaming(entry.data + offset)
    return _Place(Space.GLOBAL, offset, entry.data, entry.validity, index)


def _require_inside(offset: U64, kind: AccessType, limit: U64, slow_path: str, *, has_cells: bool) -> U64:
    """Vector code checks no scattered cells: its gathers and scatters would be slower than scalar code."""
    worst = LanePattern.BROADCAST if has_cells else LanePattern.SCATTERED
    offset = hints.likely_stride(offset, kind.width, limit, LanePattern.STRIDED if Mode.WRITES in kind.mode else worst)
    jump_if(hints.known_false(_is_outside(offset, kind, limit)), slow_path, unlikely=True)
    return offset


def _shared_array(emitter: Emitter, operand: Address, address: U64) -> tuple[U64, U64, U64]:
    """Returns the generic address of the array accessed, its size, and its offset in the block's shared memory."""
    layout = emitter.kernel.shared
    roots = emitter.routine.provenance.of(operand)
    tags = {layout.tag_of(root.symbol) for root in roots if root.symbol in layout.addresses}
    if len(tags) == 1 and (array := layout.static_array(min(tags))):
        start = addresses.SHARED_BASE + layout.own_block + (min(tags) << addresses.SHARED_TAG_SHIFT) + array.start
        return U64(start), U64(array.size_bytes), U64(array.start)
    tag = min(tags) if len(tags) == 1 else hints.uniform(addresses.shared_tag(address) % addresses.SHARED_TAGS)
    region = emitter.launch.shared_arrays[tag]
    return region.start + layout.own_block, region.size_bytes, region.offset


def _tell_plugins(
    emitter: Emitter, kind: AccessType, found: _Place, writes: Bool, slow_path: str, stored: Sequence[Value] = ()
) -> None:
    where, is_unchanged = (found.space, found.offset, found.tlb_index), functools.partial(_is_unchanged, found, stored)
    for plugin in instrumentation() if Mode.UNOBSERVED not in kind.mode else ():
        plugin.on_inline_access(InlineAccess(emitter.step, kind, *where, writes, slow_path, is_unchanged))
