"""The wording of a data race."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nbgpu import errors
from nbgpu.faults import Names, Place, Site, Thread, element
from nbgpu.ptx.syntax import Instruction, SourceLine
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.checks.races.facts import KernelFacts
from nbgpu.simulator.checks.races.patterns import Pattern
from nbgpu.simulator.checks.races.placement import PartialBarrier, Placement, SourceAccess, Split, place_barrier
from nbgpu.simulator.instructions.async_copy.tracking import AsyncActivity
from nbgpu.simulator.reports import Conflict, party_lines

PAST = {"reads": "read", "writes": "wrote", "updates": "updated"}
IN_A_BLOCK, BETWEEN_BLOCKS = ("warp", "block"), ("grid", "flag")
CURES = {
    "in flight": "Wait for the copy before touching what it fills, and then for the threads that started it.",
    "copied": "A thread waits only for its own copies: put `__syncthreads()` after that wait.",
    "proxy": "TMA and tensor cores see stores only after a fence: call `gpu::fence_async_shared()`, then a barrier.",
    "refill": "TMA may overtake earlier reads: have the readers call `gpu::fence_async_shared()` before their barrier.",
    "lock": "Hold the lock for both. Call `__threadfence()` just after taking it, and again just before releasing it. "
    "If one thread holds it for its whole block, also put `__syncthreads()` at both places.",
    "flag": "A flag orders two blocks only if the writer calls `__threadfence()` before it is raised, and the reader "
    "waits for it. Where one thread raises it or waits for a whole block, put `__syncthreads()` after the others' "
    "fences, and again after that wait.",
    "scope": "An atomic with block scope is atomic only within its block: drop the `_block`, or widen the scope.",
    "cluster": "Put `gpu::cluster::sync()` between the two: `__syncthreads()` reaches only one block.",
    "grid": "Blocks run in any order. Use an atomic or a second launch; or `__threadfence()` before raising a flag.",
}
ALL_WRITE = "If they all contribute, use an atomic such as `atomicAdd`. Otherwise give each its own element."
ATOMIC_CURES = {
    Pattern.SAME_ELEMENT: "Both update it: use an atomic, such as `atomicAdd`.",
    Pattern.TEST_AND_SET: "Both test it, and then may set it: do that in one step, with `atomicCAS` or `atomicMax`.",
}
NO_BARRIER = "No barrier reaches other blocks: "
IN_LOCKSTEP = "`volatile` counts on a warp's lanes running in step, which GPUs since Volta do not promise."
EACH_STEP = " A step such as `s[t] += s[t + 8]` needs two: `x = s[t + 8]; __syncwarp(); s[t] += x; __syncwarp();`"
NOT_A_FLAG = "`volatile` orders nothing, and makes no update atomic."
ONLY_IN_WARPS = " Only lanes of one warp race here. Between warps it takes `__syncthreads()`."
OTHER_BLOCKS = " If other blocks touch it too, no barrier will do: write to a second array, or use an atomic."
START_LATER = "Start it only once the other thread has said that it is done, at a barrier or an mbarrier."


class RaceSide(NamedTuple):
    """One of the two accesses."""

    thread: Thread
    site: Site
    verb: str
    activity: AsyncActivity | None = None


@dataclass(eq=False)
class Race(Conflict):
    """A data race between two threads of one launch."""

    place: Place
    later: RaceSide
    earlier: RaceSide
    relation: str  # A key of CURES, or "warp" or "block".
    pattern: Pattern
    has_other_blocks: bool  # Other blocks can reach the same memory.
    is_only_in_warps: bool  # Every race so far was between lanes of one warp.
    are_volatile: bool
    counts_on_lockstep: bool  # The race would be harmless if a warp's lanes ran in step.
    kernel: LinkedKernel

    @property
    def sites(self) -> tuple[Site, Site]:
        return self.later.site, self.earlier.site

    @property
    def culprit(self) -> Thread:
        return self.later.thread

    @property
    def touched(self) -> tuple[Place, Site]:
        return self.place, self.later.site

    @property
    def rival(self) -> tuple[Thread, Site]:
        return self.earlier.thread, self.earlier.site

    @property
    def has_final_cure(self) -> bool:
        """Whether no race between other threads can call for a wider barrier, or rule one out."""
        return self.relation not in IN_A_BLOCK or not (self.is_only_in_warps or self.has_other_blocks)

    def underlies(self, other: "Race") -> bool:
        """Says whether its cure serves for both, where that of `other` would not."""
        later, earlier = self.later.site.trace, self.earlier.site.trace
        others = other.later.site.trace, other.earlier.site.trace
        if self.relation in BETWEEN_BLOCKS:  # The same two lines race between blocks too, so no barrier will do.
            needs_atomic = other.pattern in ATOMIC_CURES or other.later.verb == other.earlier.verb
            return other.relation in IN_A_BLOCK and {later, earlier} == set(others) and not needs_atomic
        # It is between the rounds of a loop that `other` only follows.
        is_followed = later == earlier == others[1] != others[0]
        return is_followed and self.pattern is Pattern.ROUNDS and self.relation in IN_A_BLOCK

    def explain(self, names: Names) -> errors.Error:
        subject = element(self.place, names.array(self.place, self.later.site), whole=False)
        earlier = "started to copy into" if self.relation == "in flight" else PAST[self.earlier.verb]
        later, action = f"{self.later.verb} it", f"{earlier} it, and nothing orders the two"
        cure = self._cure(names)
        if self.later.activity:
            later = f"starts {self.later.activity.name} that {later}"
            has_own_cure = self.relation in ("proxy", "refill", "in flight", *BETWEEN_BLOCKS)
            cure = CURES[self.relation] if has_own_cure else START_LATER
        if activity := self.earlier.activity:
            action = f"started {activity.name} that {self.earlier.verb} it, and may still be running"
            cure = CURES[self.relation] if self.relation in BETWEEN_BLOCKS else activity.cure
        lines = [
            f"{names.kernel} has a race on {subject}",
            *party_lines(names, [(self.later.thread, later, self.later.site)]),
            *party_lines(names, [(self.earlier.thread, action, self.earlier.site)]),
            *[IN_LOCKSTEP if self.counts_on_lockstep else NOT_A_FLAG] * self.are_volatile,
            cure,
            "If the algorithm tolerates this race, end either line with `// race: ok`.",
        ]
        return errors.DataRace("\n  ".join(lines), names.line(self.later.site))

    def _cure(self, names: Names) -> str:
        is_one_line = names.quote(self.later.site) == names.quote(self.earlier.site)
        if self.relation in (*IN_A_BLOCK, "cluster", *BETWEEN_BLOCKS) and not self.counts_on_lockstep:
            if is_one_line and "reads" not in (self.later.verb, self.earlier.verb):
                return ALL_WRITE
            if self.pattern in ATOMIC_CURES:
                return ATOMIC_CURES[self.pattern]
            if self.relation == "grid":
                return self._cure_between_blocks(is_one_line)
        if self.relation in CURES:
            return CURES[self.relation]
        barrier = "`__syncwarp()`" if self.is_only_in_warps else "`__syncthreads()`"
        if is_one_line and self.pattern not in (Pattern.ROUNDS, Pattern.APART):
            cure = f"Read into a variable, put {barrier} after that, and only then write."
        else:
            cure = _advice(barrier, self._placement(names))
        if self.counts_on_lockstep:
            return cure + EACH_STEP
        return cure + ONLY_IN_WARPS * self.is_only_in_warps + OTHER_BLOCKS * self.has_other_blocks

    def _cure_between_blocks(self, is_one_line: bool) -> str:
        verbs = [self.later.verb, self.earlier.verb]
        if sorted(verbs) == ["updates", "writes"]:
            return f"{NO_BARRIER}give it its first value before the launch."
        if sorted(verbs) == ["reads", "updates"]:
            return f"{NO_BARRIER}use what the atomic returns, or read it in a second launch."
        if is_one_line:
            return f"{NO_BARRIER}write to a second array."
        if "reads" in verbs and not self.kernel.derived(KernelFacts).has_strong_accesses:
            return f"{NO_BARRIER}write to a second array, or read it in a second launch."
        return CURES["grid"]

    def _placement(self, names: Names) -> Placement | Split | PartialBarrier | None:
        def access(side: RaceSide) -> SourceAccess:
            return SourceAccess(side.site, side.verb, _lines(item for item in nearby if item.decoded.verb == side.verb))

        nearby = list(_accesses_to(self.place.extent.space, self.kernel))
        kinds = ("barrier", "barrier.warp") if self.is_only_in_warps else ("barrier",)
        barriers = _lines(item for item in self.kernel.instructions if item.decoded.name in kinds)
        return place_barrier(names, access(self.earlier), access(self.later), barriers)


def _accesses_to(space: str, kernel: LinkedKernel) -> Iterator[Instruction]:
    """A `-G` build uses generic addresses throughout."""
    for routine in kernel.routines.values():
        for item in (own for own in routine.instructions if own.address):
            is_shared = any(root.symbol in kernel.shared.addresses for root in routine.provenance.of(item.address))
            if space == (item.decoded.space or ("shared" if is_shared else "global")):
                yield item


def _lines(instructions: Iterable[Instruction]) -> set[SourceLine]:
    return {line for item in instructions for line in item.trace}


def _advice(barrier: str, placement: Placement | Split | PartialBarrier | None) -> str:
    if not placement:
        return f"Put {barrier} between the two, where every thread reaches it."
    if isinstance(placement, PartialBarrier):
        return f"The barrier of line {placement.line} does not hold both threads: use {barrier}, where both reach it."
    if isinstance(placement, Split):
        branch, first, second, is_condition = placement
        if is_condition:
            return f"Work out the condition of line {first} in a variable, and put {barrier} just after that."
        return (
            f"The arms of the `{branch.keyword}` of line {branch.first} run side by side. Make two of it: first one "
            f"for line {first}, then {barrier}, and then one for line {second}."
        )
    after, access, before, within = placement
    if before is None:
        noun = "read" if access.verb == "reads" else "write"
        cure = f"The {noun} belongs to the loop's next round. End each round with {barrier}, after line {after}."
        return cure + (f" The loop of line {within.first} needs braces for that." if within else "")
    cure = f"Put {barrier} after line {after}, where every thread reaches it before line {before}."
    return cure + (f" If some threads skip the `if` of line {within.first}, split it there." if within else "")
