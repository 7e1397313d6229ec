"""Turns a warp's path through the PTX into its path through the machine code.

The assembler unrolls loops, joins blocks with predicates and adds slow paths, so the two have different blocks. For
each block of the PTX we pick one instruction whose copies in the machine code are easy to tell: its markers. The answer
is the shortest path that meets a marker for each block that the warp ran, in order, which the Viterbi algorithm finds.

Say a loop ran 6 times, and the assembler made a loop of 4 copies and then one of 1. The shortest path goes once through
the first and twice through the second.
"""

import collections
import functools
import heapq
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.measure.estimating.machine_code import MachineCode
from nbgpu.ptx.syntax import Instruction

ARITHMETIC, MERGEABLE = r"[FDH](FMA|MUL|ADD)", ("LDS", "STS", "LDL", "STL")
# A PTX instruction, and the one machine instruction that each copy of it has. The assembler seldom moves or repeats
# those of the first table.
FIRM_MARKERS = {
    r"(ldu?|st)\.(?!param|const)|ldmatrix|stmatrix|cp\.async\.c[ag]": r"(LD|ST)(G|S|L|SM|GSTS)?\b",
    r"atom|red\.": r"ATOM|REDG?\b",
    r"bar(rier)?\.(?!warp)": r"BAR|UCGABAR",
    r"cp\.(reduce\.)?async\.bulk\.(?!commit|wait|prefetch)": r"UTMA(LD|ST|RED)G|UBLK",
    r"tex|tld4": r"TEX|TLD",
    r"tcgen05\.mma": r"UTC.MMA",
    r"shfl": r"SHFL",
    r"(div|rem)\.[su]64": r"CALL",  # Beside it the compiler puts a short way, for numbers that fit in 32 bits.
    r"mbarrier\.(?!init)": r"SYNCS",
    r"mma\..*m16n8k(8|16)\..*16\.": r"HMMA",
    r"(fma|mul|add|sub)\..*f(16|32|64)": ARITHMETIC,
}
LOOSE_MARKERS = {
    r"(div|rem|rcp|sqrt|rsqrt|ex2|lg2|sin|cos|tanh)\.": r"MUFU",
    r"(mul|mad)\.(lo|hi|wide)\.[su]32": r"U?IMAD(?!\.MOV)",
    r"(and|or|xor|shl|shr|shf)\..*32": r"U?(LOP3|SHF)",
    r"(add|sub)\.[su]32": r"U?IADD3|VIADD|IMAD\.IADD",
    r"min|max": r"\w*MNMX",
}
LAST_MARKERS = {r"setp": r"\w*SETP(?!.*EX)", r"bra": r"BRA"}  # The tests of `a && b` may all get the line of one.
SUBSTANTIAL = 4  # In machine instructions. A block with no marker and less code than this may be left out.
STATES_PER_BLOCK = 2  # That the search keeps. Their number would grow exponentially with a block's guards.
START = -1  # The machine block before the first.
PASSING = 0.6  # Of a jump's cost. A path may pass one block whose markers were not asked for, but never two.

Route = tuple[int, ...]  # Machine blocks.


class Markers(NamedTuple):
    """Of one PTX block."""

    copies: collections.Counter[int]  # By machine block.
    certain: set[int]  # The machine blocks that run only when the PTX block does.
    skip_cost: float  # Of taking a loose marker to be misplaced: more than the block's own code, and not much more.


class BeamState(NamedTuple):
    block: int
    used: tuple[int, ...]  # The PTX blocks whose markers this visit has met.


Beam = tuple[tuple[BeamState, float], ...]  # Where the warp may be, and how much longer each path is than the shortest.


class Path(NamedTuple):
    instructions: Array  # Of the machine code, in the order that they ran.
    steps: Array  # For each: the last step of the PTX path that it can belong to.


class Aligner:
    """Owns the markers of one kernel, and what it has learned from earlier paths."""

    def __init__(self, code: MachineCode, basic_blocks: Sequence[Sequence[Instruction]]) -> None:
        self._code, self._jump_cost = code, 4.0 * len(code.instructions)
        self._block_of = {index: number for number, block in enumerate(code.blocks) for index in block.instructions}
        self._by_line = collections.defaultdict(list)
        for index, instruction in enumerate(code.instructions):
            self._by_line[instruction.ptx_line].append(index)
        self._depths = np.zeros(len(code.blocks), int)  # In loops.
        for number, block in enumerate(code.blocks):
            self._depths[min([number + 1, *block.successors]) : number + 1] += 1
        self._markers = [self._choose_markers(instructions) for instructions in basic_blocks]
        self._has_markers = np.array([bool(markers.copies) for markers in self._markers])
        self._marked = {block for markers in self._markers for block in markers.certain}
        self._with_markers = {block for markers in self._markers for block in markers.copies}
        self._predecessors = collections.defaultdict(list)
        for number, block in enumerate(code.blocks):
            for successor in block.successors:
                self._predecessors[successor].append(number)
        self._beams: list[Beam] = [((BeamState(START, ()), 0.0),)]
        self._beam_numbers = {self._beams[0]: 0}
        # Loops repeat the same few moves, and warps the same few paths.
        self._advance, self._route = functools.cache(self._find_moves), functools.cache(self._find_route)
        self._routes_from, self._body = functools.cache(self._find_routes_from), functools.cache(self._find_body)
        self._jump = functools.cache(self._find_jump)
        self._paths: dict[bytes, Path] = {}

    def align(self, ptx_path: Array, lanes: Array) -> Path:
        steps = np.flatnonzero(self._has_markers[ptx_path])
        # A warp that has split runs one side, and then switches to the other.
        switches = np.append(False, lanes[steps[1:]] & lanes[steps[:-1]] == 0)[: len(steps)]
        if (key := ptx_path.tobytes() + switches.tobytes()) not in self._paths:
            self._paths[key] = self._align(ptx_path, steps, switches)
        return self._paths[key]

    def _align(self, ptx_path: Array, steps: Array, switches: Array) -> Path:
        beam, history = 0, []
        for ptx_block, is_switch in zip(ptx_path[steps].tolist(), switches.tolist()):
            beam, moves = self._advance(beam, ptx_block, is_switch)
            history.append(moves)
        endings = [(self._route(state.block, None), cost) for state, cost in self._beams[beam]]
        place = min(range(len(endings)), key=lambda place: endings[place][0][0] + endings[place][1])
        # From the end backwards: each block, with the last step that it covers.
        visits, last_step = [(block, len(ptx_path)) for block in reversed(endings[place][0][1])], len(ptx_path) + 1
        for step, moves in zip(reversed(steps.tolist()), reversed(history)):
            place, route = moves[place]
            if route:
                visits += [(route[-1], last_step - 1), *((block, step) for block in route[-2::-1])]
                last_step = step
        visits = visits or [(0, len(ptx_path))]  # Every warp runs the first block.
        bodies = [self._body(block) for block, _ in reversed(visits)]
        last_steps = np.array([step for _, step in reversed(visits)], np.int32)
        return Path(np.concatenate(bodies), np.repeat(last_steps, [len(body) for body in bodies]))

    def _choose_markers(self, instructions: Sequence[Instruction]) -> Markers:
        code, block_of = self._code, self._block_of

        def options(table: dict[str, str]) -> Iterator[list[int]]:
            for instruction in instructions:
                if wanted := next((table[pattern] for pattern in table if re.match(pattern, instruction.opcode)), None):
                    own = self._by_line[instruction.line]
                    yield from filter(None, [[at for at in own if re.match(wanted, code.instructions[at].opcode)]])

        def firmness(own: list[int]) -> tuple[int, int]:
            """What was hoisted is in no loop. Shared accesses may be merged, and arithmetic done twice."""
            name = code.instructions[own[0]].name
            trust = 0 if name in MERGEABLE else 1 if re.match(ARITHMETIC, name) else 2
            return max(self._depths[block_of[index]] for index in own), trust

        # The assembler gives a `wgmma` the line of some instruction nearby, so those are only counted.
        own_code = sorted(index for line in {item.line for item in instructions} for index in self._by_line[line])
        products = sum(item.decoded.name == "wgmma.mma_async" for item in instructions)
        counted = [index for index in own_code if "GMMA" in code.instructions[index].name][:: products or 1]
        if firm := [*options(FIRM_MARKERS), *[counted] * bool(products and counted)]:
            best = max(map(firmness, firm))
            alike = sorted((own for own in firm if firmness(own) == best), key=len)
            own = alike[len(alike) // 2 if best[1] else -1]
            certain = {block_of[index] for index in own if not code.instructions[index].is_guarded}
            return Markers(collections.Counter(block_of[index] for index in own), certain, math.inf)
        # The likeliest to be in place is where most of the block's code is.
        homes = collections.Counter(block_of[index] for index in own_code)
        loose = [*options(LOOSE_MARKERS)] or [*options(LAST_MARKERS)]
        best_home = max((homes[block_of[at]] for own in loose for at in own), default=0)
        # An unrolled loop has one copy of its counter's sum, and an instruction may get its neighbour's line.
        loose = [[at for at in own if not code.instructions[at].is_guarded] or own for own in loose]
        alike = sorted((own for own in loose if any(homes[block_of[at]] == best_home for at in own)), key=len)
        own = alike[len(alike) // 2] if alike else []
        copies = collections.Counter(block_of[index] for index in own)
        if not copies and homes.total() >= SUBSTANTIAL:
            copies[homes.most_common(1)[0][0]] = 1
        return Markers(copies, set(), 8 + 4 * homes.total() / max(copies.total(), 1))

    def _find_moves(self, beam: int, ptx_block: int, is_switch: bool) -> tuple[int, list[tuple[int, Route]]]:
        """Returns the next beam; and for each of its states, the one that it comes from and the route between."""
        (copies, _, skip_cost), best = self._markers[ptx_block], dict[BeamState, tuple[float, int, Route]]()
        for place, (state, cost) in enumerate(self._beams[beam]):
            options: list[tuple[BeamState, float, Route]] = [(state, skip_cost, ())]
            if state.used.count(ptx_block) < copies[state.block]:
                options.append((BeamState(state.block, tuple(sorted((*state.used, ptx_block)))), 0, ()))
            else:
                is_met = any(state.block in self._markers[used].certain for used in state.used)
                passing = PASSING * self._jump_cost * (state.block in self._marked and not is_met)
                routes = ((block, *(self._jump if is_switch else self._route)(state.block, block)) for block in copies)
                options += [(BeamState(block, (ptx_block,)), passing + more, route) for block, more, route in routes]
            for following, more, route in options:
                if following not in best or cost + more < best[following][0]:
                    best[following] = cost + more, place, route
        least = min(cost for cost, _, _ in best.values())
        ranked = sorted(best, key=lambda state: (state.block, best[state][0], len(state.used), state))
        by_block = (list(own)[:STATES_PER_BLOCK] for _, own in itertools.groupby(ranked, lambda state: state.block))
        kept = [state for own in by_block for state in own if best[state][0] - least < self._jump_cost / 2]
        following_beam = tuple((state, best[state][0] - least) for state in kept)
        if self._beam_numbers.setdefault(following_beam, len(self._beams)) == len(self._beams):
            self._beams.append(following_beam)
        return self._beam_numbers[following_beam], [best[state][1:] for state in kept]

    def _find_route(self, source: int, target: int | None) -> tuple[float, Route]:
        """Returns the cost and the blocks that follow `source`, up to `target` or else to the kernel's end."""
        routes, blocks = self._routes_from(source), self._code.blocks
        if target is None:
            stays = [(0.0, ())] if source != START and blocks[source].leaves else []
            exits = (routes[block] for block in routes if blocks[block].leaves)
            return min([*stays, *exits], default=(self._jump_cost, ()))
        if target in routes:
            return routes[target]
        cost, route = self._jump(source, target)
        return self._jump_cost + cost, route

    def _find_jump(self, source: int, target: int) -> tuple[float, Route]:
        """Goes on from `source` until other markers come, and then to `target` from the last markers before that."""
        both = self._routes_from(source), self._search(self._predecessors[target], self._predecessors.__getitem__)
        tail, head = (
            min((routes[block] for block in routes if block in self._with_markers), default=(0, ()))[1][:-1]
            for routes in both
        )
        route = (*tail, *reversed(head), target)
        return sum(len(self._body(block)) for block in route), route

    def _find_routes_from(self, source: int) -> dict[int, tuple[float, Route]]:
        blocks = self._code.blocks
        return self._search([0] if source == START else blocks[source].successors, lambda at: blocks[at].successors)

    def _search(
        self, firsts: Sequence[int], neighbours: Callable[[int], Sequence[int]]
    ) -> dict[int, tuple[float, Route]]:
        """Dijkstra's algorithm. Returns the cheapest route to each block that costs less than a jump."""
        found: dict[int, tuple[float, Route]] = {}
        queue: list[tuple[float, Route]] = sorted((len(self._body(block)), (block,)) for block in firsts)
        while queue and queue[0][0] < self._jump_cost:
            cost, route = heapq.heappop(queue)
            if route[-1] not in found:
                found[route[-1]] = cost, route
                cost += PASSING * self._jump_cost * (route[-1] in self._marked)
                for block in neighbours(route[-1]):
                    heapq.heappush(queue, (cost + len(self._body(block)), (*route, block)))
        return found

    def _find_body(self, number: int) -> Array:
        """Returns a block's instructions, and those of the assembler's routine that it calls."""
        blocks = self._code.blocks
        own, callee = np.array(blocks[number].instructions, np.int32), blocks[number].callee
        if callee is None:
            return own
        routes = self._search([callee], lambda at: blocks[at].successors)
        returns = [routes[block] for block in routes if blocks[block].leaves]
        # The quickest ways out are for special cases, such as zero. The usual way is as a rule the longest.
        return np.concatenate([own, *map(self._body, max(returns, default=(0, ()))[1])])
