"""Adds the misses of two small caches to the operations: that of instructions, and that of constants."""

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.measure.estimating.constants import Constants
from nbgpu.measure.estimating.machine_code import MachineCode
from nbgpu.measure.estimating.multiprocessor import SCHEDULERS, Pipe
from nbgpu.measure.estimating.operations import width_of
from nbgpu.measure.estimating.placement import GridPlacement
from nbgpu.measure.estimating.trace import WarpTrace

UNIFORM_READS = ("ULDC", "LDCU")
CONSTANT_LINE_BYTES, INSTRUCTION_BYTES = 64, 16


def add_instruction_misses(operations: Array, code: MachineCode, runs: Array, constants: Constants) -> None:
    """If more code runs than the cache holds, all of it is fetched again each time, but for the loops that fit."""
    before = INSTRUCTION_BYTES * np.append(0, np.cumsum(runs > 0))
    is_missed = np.full(len(runs), before[-1] > constants.instruction_cache_bytes)
    for block in code.blocks:
        for start in (code.blocks[successor].instructions.start for successor in block.successors):
            stop = block.instructions.stop
            is_missed[start:stop] &= before[stop] - before[start] > constants.instruction_cache_bytes
    operations["issue_cycles"][is_missed] = constants.fetch_cycles
    operations["stall"][is_missed] = np.maximum(operations["stall"][is_missed], constants.fetch_latency)


def add_constant_misses(
    operations: Array, code: MachineCode, trace: WarpTrace, placement: GridPlacement, constants: Constants
) -> None:
    """A read of constant memory at an index in a uniform register goes through a scheduler's cache of a few lines.

    If the table is longer, a warp misses each line once. Warps of different blocks are also at different places in it,
    and evict each other's lines.
    """
    reads = {
        index: item
        for index, item in enumerate(code.instructions)
        if item.name in UNIFORM_READS and "][UR" in item.operands and item.ptx_line in trace.constant_spans
    }
    spans = {trace.constant_spans[item.ptx_line] for item in reads.values()}
    lines = len({at // CONSTANT_LINE_BYTES for span in spans for at in (*span[::CONSTANT_LINE_BYTES], span[-1])})
    if lines <= (capacity := constants.uniform_cache_lines):
        return
    is_crowded = placement.resident > 1 and placement.resident * trace.warps_per_block > SCHEDULERS * capacity
    for index, item in reads.items():
        operation = operations[index]
        operation["stall"] += constants.uniform_miss_latency * width_of(item) / CONSTANT_LINE_BYTES
        operation["pipe"] = Pipe.CONSTANT
        operation["pipe_cycles"] = is_crowded * (1 - capacity / lines) * constants.uniform_miss_cycles
