"""Follows a long warp for a while in each phase of its kernel, so that a late phase is not lost behind an early one.

A round has an allowance. Once that is spent, it ends with a pass of some loop, and the basic blocks that it met are
closed for good. New code opens the next round. What the rounds see is thus a path that the warp could have taken, had
its loops been shorter.
"""

from nbgpu.measure.profiling.basic_blocks import block_starts
from nbgpu.native import U32, U64, Bool, Field, Record, otherwise, when
from nbgpu.ptx.syntax import Instruction
from nbgpu.simulator.analysis.linking import LinkedKernel

FEWEST_PASSES = 32  # Of an inner loop, before it is closed. The assembler may have unrolled a shorter one whole.


class BlockRound(Record):
    """Of one warp and one basic block."""

    round = Field(U32)  # One more than that in which the warp first came. Zero until then.
    visits = Field(U32)  # That were followed.


class Rounds(Record):
    """Of one warp."""

    current = Field(U32)
    has_gap = Field(U32)  # It has been through a closed block since it last met a new one.
    spent = Field(U64)

    def is_open(self, block: BlockRound) -> Bool:
        return block.round - 1 >= self.current

    def admit(self, block: BlockRound, fewest_visits: U32 | int, allowance: U64) -> Bool:
        """Takes an open block. Says whether to follow the warp through it, or else ends the round."""
        with when(block.round == 0):
            block.round, self.has_gap = self.current + 1, 0
        goes_on = ((self.spent < allowance) | (block.visits < fewest_visits)) & (self.has_gap == 0)
        with when(goes_on):
            block.visits += 1
        with otherwise():
            self.current, self.spent = self.current + 1, 0
        return goes_on


def fewest_visits(kernel: LinkedKernel) -> dict[Instruction, int]:
    """Returns how many each block needs before a round may end there, by the block's first instruction."""
    loops, starts = [block.loop for block in kernel.entry.blocks if block.loop], kernel.derived(block_starts)
    inner = {block for loop in loops for block in loop[1:]}
    heads = (filter(starts.__contains__, loop[0].instructions) for loop in loops if loop[0] not in inner)
    return dict.fromkeys(starts, FEWEST_PASSES) | {first: 1 for own in heads for first in list(own)[:1]}
