"""Writes the vector function of a region. Each block runs once for all the lanes that reach it, under their mask."""

import collections
import enum
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from nbgpu.native import S32, U32, U64, Bool, Value, Variable, ret, when
from nbgpu.native.control import jump_if
from nbgpu.native.module import INVARIANT, compute, current_body, emit, new_label, place
from nbgpu.ptx.analysis.control_flow import BasicBlock
from nbgpu.simulator.memory.translation import is_outside
from nbgpu.simulator.state.access import WIDTHS
from nbgpu.simulator.vectorizer import memory, strides, values
from nbgpu.simulator.vectorizer.hints import LanePattern
from nbgpu.simulator.vectorizer.parser import IrStatement, IrVariable
from nbgpu.simulator.vectorizer.region import DominatorNode, NotVectorizable, ResumeRegion, written_in
from nbgpu.simulator.vectorizer.undo import UNDO_LOG_BYTES, WIDEST_ELEMENT_BYTES, UndoEntry, roll_back
from nbgpu.simulator.vectorizer.values import MASK, NO_LANES, LaneValue, bits_of, wide

FEWEST_LANES = 3  # With fewer, scalar code is as quick.
MOST_IDLE_PASSES = 128  # A loop that goes on for this long with one lane aborts.


class Attempt(enum.IntEnum):
    """How a vector function has ended."""

    COMMITTED = 0
    PREFETCHED = 1  # It has aborted, but its prefetches help the scalar code, so it earns no backoff.
    ABORTED = 2


def write_region(
    region: ResumeRegion, arguments: Sequence[tuple[Value, int]], file: U64, lanes: U32, log: UndoEntry
) -> U32:
    """Writes the body of a function that runs the `lanes`, and returns an `Attempt`.

    `arguments` are lane 0's, each with its stride. `file` is the `Exclusive` one, whose words lie side by side.
    """
    given = {
        f"%p{number}": values.strided(value.llvm, value.text, stride) if stride else LaneValue(value.text)
        for number, (value, stride) in enumerate(arguments)
    }
    return _Translator(region, given, file, log).write(lanes)


class _Edge(NamedTuple):
    """Lanes that wait for a block to have its turn. With no target, they have returned."""

    order: int  # The place of the block that they left, in the order in which blocks run.
    target: BasicBlock | None
    condition: Bool | None = None  # If it is uniform, they are all of that block's lanes or none.


class _Translator:
    """Owns the values, variables and masks of the function that is being written."""

    def __init__(self, region: ResumeRegion, given: dict[str, LaneValue], file: U64, log: UndoEntry) -> None:
        self._region, self._file, self._log = region, file, log
        self._values = dict(given)
        self._path: dict[DominatorNode, None] = {}  # The current node, after those that dominate it.
        self._known: dict[Hashable, tuple[Any, DominatorNode]] = {}  # Values of variables, and each `Spacing`.
        self._variables: dict[IrVariable, str] = {}
        self._pending = collections.defaultdict[BasicBlock, str](lambda: memory.new_vector_variable("i1"))
        self._edges: list[_Edge] = []
        self._written: dict[DominatorNode | None, tuple[int, str]] = {}  # Each one's order, and its mask.
        self._mask, self._waiting = NO_LANES, 0  # The current block's lanes; the variables that other lanes need.
        self._log_end = Variable(log)
        # Each pass through a loop earns its lanes less FEWEST_LANES. Below zero, the function aborts.
        self._credit = Variable(S32(MOST_IDLE_PASSES * (FEWEST_LANES - 1)))
        self._follows_loop, self._failure = False, Variable(U32(Attempt.ABORTED))
        self._needless_lines: list[slice] = []  # They log the stores that no abort follows.
        self._logged, self._aborted = 0, new_label()

    def write(self, lanes: U32) -> U32:
        liveness, lines = self._region.liveness, current_body().lines
        read_first = set(liveness.names_in(liveness.live_in[self._region.root.block]))
        for slot in self._region.written:
            self._variables[slot] = memory.new_vector_variable(slot.kind)
            if slot in read_first and isinstance(slot.name, int):
                _store_vector(self._variables[slot], slot.kind, self._read_word(slot))
        start = len(lines)
        self._write_tree(self._region.root, values.mask_of(lanes))
        for needless in reversed(self._needless_lines):
            del lines[needless]
        lines[start:start] = (f"store {MASK} {NO_LANES}, {MASK}* {name}" for name in self._pending.values())
        ret(U32(Attempt.COMMITTED))
        place(self._aborted)
        roll_back(self._log, self._log_end.value)
        return self._failure.value

    def _write_tree(self, root: DominatorNode, mask: str) -> None:
        """A block that no lane reaches is skipped, with all that it dominates."""
        stack: list[DominatorNode | str] = [root]  # A label ends a node.
        while stack:
            if isinstance(node := stack.pop(), str):
                place(node)
                self._path.popitem()
                continue
            self._mask, has_lanes = (mask, None) if node is root else self._gather_lanes(node)
            stack.append(skipped := new_label())
            if has_lanes is not None:
                jump_if(~has_lanes, skipped)
            self._written[node], self._path[node] = (len(self._written), self._mask), None
            if node.body:
                self._write_loop(node, node.body)
            else:
                self._write_block(node.block)
            stack += reversed(node.children)

    def _gather_lanes(self, node: DominatorNode) -> tuple[str, Bool | None]:
        """Returns the mask of the lanes that wait for a node; and whether there are any, unless that is certain."""
        assert node.parent
        order, parent_mask = self._written[node.parent]
        arriving = [edge for edge in self._edges if edge.target is node.block]
        self._edges = [edge for edge in self._edges if edge.target is not node.block]
        mask = self._take_pending(node.block)
        if all(edge.order < order for edge in self._edges):
            return parent_mask, None
        if len(arriving) == 1 and arriving[0].order == order and arriving[0].condition is not None:
            return parent_mask, arriving[0].condition
        return mask, bits_of(mask) != 0

    def _take_pending(self, block: BasicBlock) -> str:
        mask = _load_vector(self._pending[block], "i1")
        _store_vector(self._pending[block], "i1", NO_LANES)
        return mask

    def _write_loop(self, node: DominatorNode, body: DominatorNode) -> None:
        # Lanes that have left in an earlier pass wait all through this one.
        exits = {target for block in node.loop for target in block.successors}.difference(node.loop)
        self._edges += [_Edge(self._written[node][0], target) for target in exits]
        for slot in written_in(node.loop):
            self._known.pop(slot, None)
        known, logged, repeat = len(self._values), self._logged, new_label()
        _store_vector(self._pending[node.block], "i1", self._mask)
        place(repeat)
        self._follows_loop = False
        self._write_tree(body, self._take_pending(node.block))
        self._edges = [edge for edge in self._edges if edge.target is not node.block]
        lanes, done = bits_of(_load_vector(self._pending[node.block], "i1")), new_label()
        jump_if(lanes == 0, done)
        self._credit.value += lanes.population() - FEWEST_LANES
        self._abort_if(self._credit.value < 0)
        if self._logged > logged:  # The log must keep room for every store of the region to run once more.
            self._abort_if(self._log_end.value > self._log + (UNDO_LOG_BYTES - self._region.size * UndoEntry.stride))
        jump_if(Bool(True), repeat)
        place(done)
        self._follows_loop = True
        # Lanes leave in different passes, so a value from the loop is no longer uniform or strided.
        while len(self._values) > known:
            self._values.popitem()

    def _write_block(self, block: BasicBlock) -> None:
        live_in, order = self._region.liveness.live_in, len(self._written) - 1
        self._waiting = 0
        for target in filter(None, (edge.target for edge in self._edges)):
            self._waiting |= live_in[target]
        statements: list[Any] = block.instructions
        for statement in statements:
            if (result := self._write_statement(statement)) is not None:
                self._values[statement.result] = result
        if block not in self._region.conditions:
            self._leave(_Edge(order, block.successors[0] if block.successors else None, Bool(True)), self._mask)
            return
        condition = self._value(self._region.conditions[block])
        for target, holds in zip(block.successors, (True, False)):
            uniform = None if condition.vector else Bool.named(condition.scalar) == holds
            self._leave(_Edge(order, target, uniform), values.where(self._mask, condition.widened("i1"), holds))

    def _leave(self, edge: _Edge, mask: str) -> None:
        self._edges.append(edge)
        if edge.target:
            pending = self._pending[edge.target]
            _store_vector(pending, "i1", compute(f"or {MASK} {_load_vector(pending, 'i1')}, {mask}"))

    def _value(self, text: str) -> LaneValue:
        if text[0] == "%" and text not in self._values:
            raise NotVectorizable
        return self._values.get(text) or LaneValue(text)

    def _write_statement(self, statement: IrStatement) -> LaneValue | None:
        operands, mask = [self._value(operand.text) for operand in statement.operands], self._mask
        match statement.opcode:
            case "get":
                return self._get(*statement.reads)
            case "set":
                self._set(statement.writes[0], operands[0])
            case "keep":
                for slot in (slot for slot in statement.reads if slot in self._variables):
                    self._write_word(slot)
            case "load" if not operands[0].vector:  # Nothing that is at a uniform address changes in a transaction.
                kind = statement.text
                pointer = memory.pointer_to(kind, operands[0].scalar)
                return LaneValue(compute(f"load {kind}, {kind}* {pointer}, align 1, {INVARIANT}"))
            case "load":
                return LaneValue(vector=memory.load(operands[0], statement.text, mask))
            case "store":
                self._store(operands[0], statement.text, operands[1].widened(statement.text))
            case "stride":
                width, limit, worst = (operand.scalar for operand in operands[1:])
                return self._guess_stride(operands[0], int(width), U64.named(limit), LanePattern(int(worst)))
            case "false":
                return LaneValue(Bool(False).text)
            case "uniform":
                return self._uniform(operands[0], int(operands[1].scalar))
            case "streaming":
                memory.prefetch(*operands)
            case "miss":
                if not self._follows_loop:  # Running a loop twice would cost more than the misses.
                    with when(memory.prefetch_if_scattered(operands[0].widened("i64"), mask)):
                        self._failure.value = Attempt.PREFETCHED
                self._abort_if(Bool(True))
            case "abort if" | "abort unless":
                self._abort_if(_is_any(mask, operands[0], holds=statement.opcode == "abort if"))
            case _:
                return values.evaluate(statement, operands, mask)
        return None

    def _guess_stride(self, offset: LaneValue, width: int, limit: U64, worst: LanePattern) -> LaneValue:
        derivation, stride = strides.derivation_of(offset, width)
        if not (spacing := self._recall(key := (derivation.root, stride, self._mask))):
            spacing = self._remember(key, strides.measure(derivation, stride, self._mask))
        stride *= derivation.scale * strides.is_worthwhile(stride * derivation.scale, width, worst, self._follows_loop)
        guessed, guess = strides.with_guess(offset, derivation, spacing, stride, width, worst)
        for lane in (guess.first_lane, guess.last_lane):
            self._abort_if(is_outside(guessed.at(lane), U64(WIDTHS.index(width)), limit))
        with when(~guess.is_right if worst is LanePattern.STRIDED else ~(guess.is_right | guess.is_same)):
            may_go_on = worst is LanePattern.SCATTERED
            self._abort_if(strides.is_any_outside(derivation, width, limit, self._mask) if may_go_on else Bool(True))
        return guessed

    def _uniform(self, value: LaneValue, shift: int) -> LaneValue:
        if not value.vector:
            return LaneValue((U64.named(value.scalar) >> shift).text)
        if (guess := value.guess) and guess.worst is not LanePattern.SCATTERED:
            self._abort_if((first := value.at(guess.first_lane) >> shift) != value.at(guess.last_lane) >> shift)
            return LaneValue(first.text)
        vector = compute(f"lshr {wide('i64')} {value.vector}, {LaneValue(str(shift)).widened('i64')}")
        own = values.first_active(self._mask, vector)
        self._abort_if(~values.all_equal(self._mask, "i64", vector, own.widened("i64")))
        return own

    def _remember(self, key: Hashable, value: Any) -> Any:
        """Keeps something for the blocks that the current one dominates."""
        self._known[key] = value, next(reversed(self._path))
        return value

    def _recall(self, key: Hashable) -> Any:
        value, node = self._known.get(key, (None, None))
        return value if node in self._path else None

    def _abort_if(self, condition: Bool) -> None:
        if condition.constant != 0:
            jump_if(condition, self._aborted, unlikely=True)
            self._needless_lines.clear()

    def _get(self, slot: IrVariable) -> LaneValue:
        if known := self._recall(slot):
            return known
        if slot in self._variables:
            vector = _load_vector(self._variables[slot], slot.kind)
        else:
            vector = self._read_word(slot) if isinstance(slot.name, int) else "undef"
        return self._remember(slot, LaneValue(vector=vector))

    def _set(self, slot: IrVariable, value: LaneValue) -> None:
        variable, vector = self._variables[slot], value.widened(slot.kind)
        if self._region.liveness.contains(self._waiting, slot):
            vector = values.blend(self._mask, slot.kind, vector, _load_vector(variable, slot.kind))
        _store_vector(variable, slot.kind, vector)
        self._remember(slot, value)

    def _read_word(self, slot: IrVariable) -> str:
        """Every lane has such a word, so no mask is needed."""
        row = wide("i64")
        words = compute(f"load {row}, {row}* {memory.pointer_to(row, self._row(slot).scalar)}, align 8, {INVARIANT}")
        return words if slot.kind == "i64" else compute(f"trunc {row} {words} to {wide(slot.kind)}")

    def _write_word(self, slot: IrVariable) -> None:
        vector = self._get(slot).widened(slot.kind)
        words = vector if slot.kind == "i64" else compute(f"zext {wide(slot.kind)} {vector} to {wide('i64')}")
        self._store(self._row(slot), "i64", words)

    def _row(self, slot: IrVariable) -> LaneValue:
        return LaneValue((self._file + 8 * int(slot.name)).text, stride=8)

    def _store(self, address: LaneValue, kind: str, vector: str) -> None:
        if address.stride < memory.size_of(kind) or memory.size_of(kind) > WIDEST_ELEMENT_BYTES:
            self._abort_if(Bool(True))
            return
        if address.guess and address.guess.worst is not LanePattern.STRIDED:
            self._abort_if(~address.guess.is_right)
        lines = current_body().lines
        start, entry, old = len(lines), self._log_end.value, memory.load_strided(address, kind, self._mask)
        emit(f"store {wide(kind)} {old}, {wide(kind)}* {memory.pointer_to(wide(kind), entry.text)}, align 1")
        entry.address, entry.lanes = U64.named(address.scalar), bits_of(self._mask)
        entry.stride_bytes, entry.size_bytes, self._log_end.value = address.stride, memory.size_of(kind), entry.after(1)
        self._needless_lines.append(slice(start, len(lines)))
        self._logged += 1
        memory.store_strided(address, kind, self._mask, vector)


def _load_vector(variable: str, kind: str) -> str:
    return compute(f"load {wide(kind)}, {wide(kind)}* {variable}")


def _store_vector(variable: str, kind: str, vector: str) -> None:
    emit(f"store {wide(kind)} {vector}, {wide(kind)}* {variable}")


def _is_any(mask: str, condition: LaneValue, *, holds: bool) -> Bool:
    if condition.vector:
        return bits_of(values.where(mask, condition.vector, holds)) != 0
    return Bool.named(condition.scalar) == holds
