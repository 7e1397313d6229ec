"""Warp collectives: shuffles, votes, matches and reductions."""

import zlib
from collections.abc import Callable
from typing import Any

from nbgpu.native import (
    F32,
    U32,
    U64,
    Function,
    Value,
    Variable,
    jit,
    maximum,
    otherwise,
    select,
    set_bits,
    when,
)
from nbgpu.native.control import unrolled
from nbgpu.simulator.codegen.emitter import Emitter
from nbgpu.simulator.codegen.poison import whole
from nbgpu.simulator.codegen.table import emitted, flatten, native_type, raw
from nbgpu.simulator.engine.waits import RESOLVER, exchanged, synchronized
from nbgpu.simulator.instructions.memory.atomic import update_function
from nbgpu.simulator.instructions.scalar.floating import extreme
from nbgpu.simulator.state.events import EventKind
from nbgpu.simulator.state.poison import PoisonCause, Use, poison_from
from nbgpu.simulator.state.records import ALL_LANES, Warp
from nbgpu.sizes import WARP_SIZE

# The lane that each mode of shuffle reads from.
SOURCE_LANES: dict[str, Callable[..., Any]] = {
    "up": lambda lane, step, segment: lane - step,
    "down": lambda lane, step, segment: lane + step,
    "bfly": lambda lane, step, segment: lane ^ step,
    "idx": lambda lane, step, segment: lane & segment | step & ~segment,
}
IN_RANGE = 32  # Set beside a shuffle's source lane.


def _post_operand(emitter: Emitter, kind: str) -> None:
    """Leaves the first source, and its poison, for the other lanes."""
    poison = emitter.poison(emitter.operands[1], kind)
    emitter.warp.values[emitter.lane] = raw(emitter.read(emitter.operands[1], kind))
    emitter.warp.poisons[emitter.lane] = 0 if poison is None else poison


def _wait_for_mask(emitter: Emitter, resolve: Callable[[Warp], None], name: str = "") -> None:
    """Waits for the lanes of the last operand to reach the same opcode, on whichever line."""
    opcode, mask = emitter.instruction.opcode, emitter.demand(emitter.operands[-1], "u32", Use.IS_USED_AS_A_MASK)
    if mask.constant != ALL_LANES:
        emitter.fault_if(~mask.has(emitter.thread.bit), EventKind.LEFT_OUT_OF_MASK, mask)
    resolver = Function(f"{name or opcode}/resolve", RESOLVER.parameters, None, resolve)
    emitter.join_collective(mask, zlib.crc32(opcode.encode()) >> 1, resolver.address())


def _finish(emitter: Emitter, *results: tuple[str, Value]) -> None:
    """The first result has the poison."""
    for index, (operand, (kind, value)) in enumerate(zip(flatten(emitter.operands[:1]), results)):
        emitter.write(operand, kind, value, None if index else emitter.warp.result_poisons[emitter.lane])


def _poisoned(warp: Warp) -> U32:
    return warp.participants & ~warp.poisons.matching(0)


def _spread_poison(warp: Warp) -> None:
    """Any lane's poison spoils the results of all."""
    poison = Variable(U64(0))
    for lane in set_bits(_poisoned(warp)):
        poison.value = maximum(poison.value, warp.poisons[lane])
    warp.result_poisons.fill(whole([poison.value]), warp.participants)


def _reduce(emitter: Emitter, kind: str, combine: Callable[[Warp], Value]) -> U64:
    """Every lane gets what `combine` makes of all their values."""

    def resolve(warp: Warp) -> None:
        warp.results.fill(raw(combine(warp)), warp.participants)
        _spread_poison(warp)
        exchanged(warp)

    _post_operand(emitter, kind)
    _wait_for_mask(emitter, resolve)
    return emitter.warp.results[emitter.lane]


def _fold(emitter: Emitter, kind: str, first: Callable[[Any], Any], combine: Callable[[Any, Any], Any]) -> U32:
    """Combines `first(value)` of each lane, in order."""

    def fold(warp: Warp) -> Value:
        def own(lane: U32) -> Any:
            return first(U32(warp.values[lane]).view(native_type(kind)))

        members = warp.participants
        total = Variable(own(members.trailing_zeros()))
        for lane in set_bits(members & members - 1):
            total.value = combine(total.value, own(lane))
        return total.value

    return U32(_reduce(emitter, kind, fold))


def _resolve_shuffle(warp: Warp) -> None:
    members = warp.participants
    with when((members == ALL_LANES) & (_poisoned(warp) == 0)):
        warp.result_poisons.fill(0)
        if jit.has_half_row_registers():
            warp.results.permute(warp.values, warp.source_lanes)
        else:
            for lane in unrolled(U64(WARP_SIZE)):
                warp.results[lane] = warp.values[warp.source_lanes[lane] % IN_RANGE]
    with otherwise():
        for lane in set_bits(members):
            source = warp.source_lanes[lane] % IN_RANGE
            warp.results[lane], warp.result_poisons[lane] = warp.values[source], warp.poisons[source]
            with when(~(members >> source).has(1)):
                warp.results[lane] = 0
                warp.result_poisons[lane] = poison_from(PoisonCause.SHUFFLED, U64(warp.positions[lane] >> 1))
    exchanged(warp)


@emitted(r"shfl\.sync\.(up|down|bfly|idx)\.b32")
def shuffle(emitter: Emitter, mode: str) -> None:
    step, bounds = (emitter.demand(operand, "s32", Use.PICKS_A_LANE) for operand in emitter.operands[2:-1])
    lane, segment = native_type("s32")(emitter.lane), bounds >> 8 & 31
    limit, source = lane & segment | bounds & 31 & ~segment, SOURCE_LANES[mode](lane, step & 31, segment)
    is_in_range = source >= limit if mode == "up" else source <= limit
    warp = emitter.warp
    warp.source_lanes[emitter.lane] = select(is_in_range, source | IN_RANGE, lane)
    _post_operand(emitter, "b32")
    _wait_for_mask(emitter, _resolve_shuffle, "shfl")
    _finish(emitter, ("b32", U32(warp.results[emitter.lane])), ("pred", warp.source_lanes[emitter.lane].has(IN_RANGE)))


@emitted(r"vote\.(?:sync\.(all|any|uni|ballot)|(all|any|uni|ballot)\.sync)\.(?:pred|b32)")
def vote(emitter: Emitter, mode: str, mode_first: str) -> None:
    def count_votes(warp: Warp) -> U64:
        """Returns the lanes that vote true, and above them those that vote false."""
        against = warp.participants & warp.values.matching(0)
        return U64(against) << 32 | warp.participants & ~against

    votes = _reduce(emitter, "pred", count_votes)
    any_true, any_false = U32(votes) != 0, votes >> 32 != 0
    outcomes = {"ballot": U32(votes), "any": any_true, "all": ~any_false, "uni": ~(any_true & any_false)}
    _finish(emitter, ("b32" if "ballot" in (mode, mode_first) else "pred", outcomes[mode or mode_first]))


@emitted(r"match\.(any|all)\.sync\.(b32|b64)")
def match(emitter: Emitter, mode: str, kind: str) -> None:
    def resolve(warp: Warp) -> None:
        for lane in set_bits(members := warp.participants):
            alike = members & warp.values.matching(warp.values[lane])
            warp.results[lane] = alike if mode == "any" else select(alike == members, alike, 0)
        _spread_poison(warp)
        exchanged(warp)

    _post_operand(emitter, kind)
    _wait_for_mask(emitter, resolve)
    alike = U32(emitter.warp.results[emitter.lane])
    _finish(emitter, ("b32", alike), ("pred", alike != 0))


@emitted(r"redux\.sync\.(add|min|max|and|or|xor)\.([bus]32)")
def reduce(emitter: Emitter, name: str, kind: str) -> None:
    _finish(emitter, (kind, _fold(emitter, kind, lambda value: value, update_function(name, kind))))


@emitted(r"redux\.sync\.(min|max)(\.abs)?(\.NaN)?\.f32")
def reduce_floats(emitter: Emitter, name: str, of_magnitudes: str, keeps_nan: str) -> None:
    pick = extreme(name, "", keeps_nan, "", of_magnitudes, "f32").compute
    _finish(emitter, ("f32", _fold(emitter, "f32", lambda value: pick(value, value), pick).view(F32)))


@emitted(r"elect\.sync")
def elect(emitter: Emitter) -> None:
    def resolve(warp: Warp) -> None:
        warp.results.fill(warp.participants.trailing_zeros(), warp.participants)
        warp.result_poisons.fill(0, warp.participants)

    _wait_for_mask(emitter, resolve)
    leader = U32(emitter.warp.results[emitter.lane])
    _finish(emitter, ("b32", leader), ("pred", leader == emitter.lane))


@emitted(r"bar\.warp\.sync")
def warp_barrier(emitter: Emitter) -> None:
    _wait_for_mask(emitter, synchronized)


@emitted(r"activemask\.b32")
def active_mask(emitter: Emitter) -> None:
    emitter.converge()
    emitter.write(emitter.operands[0], "b32", emitter.warp.active)
