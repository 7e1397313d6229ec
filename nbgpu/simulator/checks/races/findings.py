"""Decodes a native `LoggedRace`, which is two shadow words and an address, into the `Race` that a report describes."""

from typing import Any, NamedTuple

from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.checks.races import locks, volatile
from nbgpu.simulator.checks.races.facts import KernelFacts
from nbgpu.simulator.checks.races.operations import OperationTracker
from nbgpu.simulator.checks.races.patterns import Pattern, relation_in_code
from nbgpu.simulator.checks.races.records import PC_SHIFT, THREAD_BITS, THREAD_SHIFT, AccessKind, Relation
from nbgpu.simulator.checks.races.report import Race, RaceSide
from nbgpu.simulator.engine.machine import Machine
from nbgpu.sizes import WARP_SIZE

CAUSES: dict[int, str] = {Relation.SCOPE: "scope", Relation.NO_PROXY_FENCE: "proxy", Relation.REFILL: "refill"}
IN_FLIGHT = AccessKind.ASYNC | AccessKind.COPYING


class ShadowAccess(NamedTuple):
    """A shadow word, with its fields unpacked."""

    word: int  # For testing against an `AccessKind`.
    pc: int
    epoch: int
    block: int
    thread: int  # Its index in the block.
    operation: int | None  # The number of an asynchronous operation.


def race_of(machine: Machine, races: Any, finding: tuple[int, ...]) -> Race:
    """`races` is the launch's `Races` struct, and `finding` holds the fields of a `LoggedRace`."""
    later_word, earlier_word, address, relation, barrier_pc = finding
    later, earlier = _unpack(machine, races, later_word), _unpack(machine, races, earlier_word)
    epoch_gap = later.epoch - earlier.epoch
    if _is_reversed_on_gpu(machine, later, earlier, barrier_pc):
        later, earlier = earlier, later

    sides = _side(machine, later), _side(machine, earlier)
    place = machine.place(later.pc, sides[0].verb, address)
    cause = _cause(machine, later, earlier, relation, place.extent.space)
    locations = [machine.kernel.locate(access.pc) for access in (later, earlier)]
    pattern = relation_in_code(*locations)
    # Old code often fills a shared array through a plain pointer, and passes it on as volatile.
    quantifier = any if (cause, place.extent.space) == ("warp", "shared") else all
    are_volatile = quantifier(volatile.is_data(location.instruction) for location in locations)
    # Lanes in lockstep still lose an update if they run one store together, or one load and then that store.
    verbs = [side.verb for side in sides]
    is_one_store = verbs == ["writes", "writes"] and later.pc == earlier.pc and epoch_gap == 0
    is_one_update = verbs == ["writes", "reads"] and pattern is Pattern.SAME_ELEMENT and epoch_gap == 1
    return Race(
        place,
        *sides,
        relation=cause,
        pattern=pattern,
        has_other_blocks=place.extent.space == "global" and machine.launch.block_count > 1,
        is_only_in_warps=cause == "warp",
        are_volatile=are_volatile,
        counts_on_lockstep=are_volatile and cause == "warp" and not (is_one_store or is_one_update),
        kernel=machine.kernel,
    )


def _unpack(machine: Machine, races: Any, word: int) -> ShadowAccess:
    pc = word % (1 << races.epoch_shift) >> PC_SHIFT
    epoch = word % (1 << races.block_shift) >> races.epoch_shift
    thread = (word & THREAD_BITS) >> THREAD_SHIFT
    if word & AccessKind.ASYNC:
        operation = word >> races.epoch_shift
        return ShadowAccess(word, pc, epoch, machine.service(OperationTracker).block_of(operation), thread, operation)
    # The block's number wraps, so take the latest block to have started whose low bits match.
    period, latest = 1 << 64 - races.block_shift, machine.launch.next_block - 1
    block = latest - (latest - (word >> races.block_shift)) % period
    return ShadowAccess(word, pc, epoch, block, thread, None)


def _are_in_one_warp(first: ShadowAccess, second: ShadowAccess) -> bool:
    return first.block == second.block and first.thread // WARP_SIZE == second.thread // WARP_SIZE


def _is_reversed_on_gpu(machine: Machine, later: ShadowAccess, earlier: ShadowAccess, barrier_pc: int) -> bool:
    """Says whether a GPU would likely make the two accesses in the other order.

    Threads run one after another here, and a GPU's side by side. So if neither thread has waited since the same
    barrier, the GPU's later access is the one that lies further on from that barrier.
    """
    facts = machine.kernel.derived(KernelFacts)
    is_same_epoch = later.epoch == earlier.epoch or (facts.has_volatile_data and not _are_in_one_warp(later, earlier))
    is_side_by_side = is_same_epoch and (later.block == earlier.block or not facts.has_strong_accesses)
    # A `cp.async` may refill what another thread has yet to read. With no barrier at all, a wait is likelier missing.
    may_be_refill = barrier_pc and later.thread != earlier.thread and not later.word & AccessKind.WRITES
    if not is_side_by_side or (later.word | earlier.word) & (AccessKind.ASYNC if may_be_refill else IN_FLIGHT):
        return False
    return (earlier.pc < barrier_pc, earlier.pc) > (later.pc < barrier_pc, later.pc)


def _side(machine: Machine, access: ShadowAccess) -> RaceSide:
    location, word = machine.kernel.locate(access.pc), access.word
    is_write = word & AccessKind.WRITES or word & (AccessKind.SUBSUMES | AccessKind.STRONG) == AccessKind.SUBSUMES
    is_atomic = location.instruction.decoded.verb == "updates" and word & AccessKind.STRONG
    verb = "updates" if is_atomic else "writes" if is_write else "reads"
    activity = None if access.operation is None else machine.service(OperationTracker).activity(access.operation)
    return RaceSide(machine.thread_name(access.block, access.thread), location.site, verb, activity)


def _cause(machine: Machine, later: ShadowAccess, earlier: ShadowAccess, relation: int, space: str) -> str:
    """Returns the `Race.relation`, which picks the cure."""
    if relation != Relation.UNORDERED:
        return CAUSES[relation]
    if later.block != earlier.block:
        scope = "cluster" if space == "shared" else "grid"
    else:
        scope = "warp" if _are_in_one_warp(later, earlier) else "block"
    if scope != "grid":
        if earlier.word & IN_FLIGHT:
            return "in flight"
        if machine.kernel.locate(earlier.pc).instruction.decoded.name == "cp.async":
            return "copied" if earlier.word & AccessKind.WRITES else scope
    if machine.kernel.derived(_has_lock):
        return "lock"
    return "flag" if scope == "grid" and machine.kernel.derived(_has_flags) else scope


def _has_lock(kernel: LinkedKernel) -> bool:
    return any(map(locks.has_lock, kernel.routines.values()))


def _has_flags(kernel: LinkedKernel) -> bool:
    """Says whether its blocks seem meant to wait for each other: it has a fence or a release, or polls."""
    repeated = set().union(*(volatile.polled(routine.blocks) for routine in kernel.routines.values()))
    polls = (item for item in kernel.instructions if id(item) in repeated and not volatile.is_data(item))
    return any(item.decoded.name == "fence" or item.decoded.order == "release" for item in kernel.instructions) or any(
        item.decoded.order != "weak" or item.decoded.name == "atom" for item in polls
    )
