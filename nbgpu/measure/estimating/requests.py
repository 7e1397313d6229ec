"""What each request to global or local memory costs: in L1, on the way to L2, in L2 and in DRAM."""

from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.measure.estimating.constants import Constants
from nbgpu.measure.estimating.dram import reach_dram
from nbgpu.measure.estimating.machine_code import MachineCode
from nbgpu.measure.estimating.multiprocessor import HardwareUnit
from nbgpu.measure.estimating.operations import BULK_COPIES
from nbgpu.measure.estimating.placement import GridPlacement
from nbgpu.measure.estimating.replay import replay
from nbgpu.measure.estimating.trace import LOCAL, READS, UPDATES, WRITES, WarpTrace, unique
from nbgpu.sizes import LINE_BYTES, SECTOR_BYTES

# Parts of opcodes.
COMBINING = ("VOTEU", "REDUX")  # With these the assembler makes one atomic of a warp's.
BYPASSING_L1 = (".STRONG.GPU", ".STRONG.SYS", ".BYPASS", *BULK_COPIES)
FLOATING = (".F16", ".BF16", ".F32", ".F64")
L1_BURST = 4  # The requests that a warp makes in its turn at L1.
PHASES = 4  # Of a launch, in each of which atomics may have another hot spot.
SLICE_LINES = 4  # So many neighbouring lines lie in one slice of L2.
# For each line: a `wmma` load takes half a sector at a time, and its rows share their banks. A row of bytes takes one.
WMMA_PASSES = 2


class RequestCosts(NamedTuple):
    """Each has an item for each request."""

    unit_cycles: Array
    latencies: Array
    reaches_dram: Array


def cost_requests(
    code: MachineCode, trace: WarpTrace, placement: GridPlacement, constants: Constants, burst: float
) -> RequestCosts:
    """`burst` is how many requests the average warp makes before it waits for one."""
    requests, verbs, sms = trace.requests, trace.requests["verb"], placement.active_sms

    def becomes(*words: str) -> Array:
        lines = [item.ptx_line for item in code.instructions if any(word in item.opcode for word in words)]
        return np.isin(requests["ptx_line"], lines)

    sectors, lines, l2_chance = _leave_l1(trace, placement, becomes(*BYPASSING_L1))
    dram_cycles, dram_chance = reach_dram(trace, placement, constants, burst)
    local_misses = (requests["array"] == LOCAL) * _local_miss_rate(trace, placement, constants)
    dram_cycles += local_misses * lines * constants.dram_line_bytes / constants.dram_copy_bytes
    dram_chance += local_misses * (verbs == READS)
    crowds = np.where(becomes(*COMBINING), 1, np.maximum(requests["crowd"], 1))
    # An atomic's sector goes to L2 once for each lane at one address.
    sectors = np.maximum(
        sectors * np.minimum(requests["lanes"] / np.maximum(requests["addresses"], 1), crowds),
        crowds * (verbs == UPDATES),
    )
    moved, is_read, is_bulk = SECTOR_BYTES * sectors, verbs == READS, becomes(*BULK_COPIES)
    passes = _l1_passes(trace)
    address_cycles = np.where(becomes(*FLOATING), constants.atomic_float_cycles, constants.atomic_integer_cycles)

    cycles = np.zeros((len(requests), len(HardwareUnit)))
    cycles[:, HardwareUnit.L1] = np.where(
        is_bulk, moved / LINE_BYTES, np.maximum(passes, requests["count"] * constants.l1_line_cycles)
    )
    port_bytes = np.where(is_bulk, constants.bulk_copy_bytes, constants.port_in_bytes)
    cycles[:, HardwareUnit.PORT_IN] = is_read * np.maximum(moved / port_bytes, lines / constants.port_in_lines)
    cycles[:, HardwareUnit.PORT_OUT] = ~is_read * np.maximum(
        moved / constants.port_out_bytes, lines / constants.port_out_lines
    )
    reading = np.maximum(
        moved / np.where(is_bulk, constants.l2_bulk_bytes, constants.l2_read_bytes), lines / constants.l2_read_lines
    )
    writing = np.maximum(moved / constants.l2_write_bytes, lines / constants.l2_write_lines)
    updating = sectors / constants.l2_atomic_sectors
    cycles[:, HardwareUnit.L2] = sms * np.select([is_read, verbs == WRITES], [reading, writing], updating)
    cycles[:, HardwareUnit.DRAM] = sms * dram_cycles
    cycles[:, HardwareUnit.ATOMIC] = sms * _contend(trace, placement, constants, sectors, crowds * address_cycles)

    generator = np.random.default_rng(0)
    luck = generator.random(len(requests))
    reaches_dram = luck < l2_chance * dram_chance
    beyond = np.where(reaches_dram, constants.dram_latency, constants.l2_latency)
    # A request waits for the slowest of its lines.
    slowest = generator.gumbel(np.log(np.maximum(lines, 1)) - np.euler_gamma)
    beyond = beyond * (1 + constants.latency_spread * slowest) + constants.atomic_latency * (verbs == UPDATES)
    latencies = np.where(luck < l2_chance, beyond, constants.l1_latency) + np.where(is_bulk, 0, passes - 1)
    return RequestCosts(cycles, latencies, reaches_dram)


def spill_cycles(size_bytes: Array, placement: GridPlacement, constants: Constants) -> Array:
    """Returns the `unit_cycles` that a store of some registers adds. L1 keeps them, but also writes them through."""
    cycles = np.zeros((len(size_bytes), len(HardwareUnit)))
    cycles[:, HardwareUnit.PORT_OUT] = size_bytes / constants.port_out_bytes
    cycles[:, HardwareUnit.L2] = placement.active_sms * size_bytes / constants.l2_write_bytes
    return cycles


def _local_miss_rate(trace: WarpTrace, placement: GridPlacement, constants: Constants) -> float:
    """Local memory stays in L2, unless that of all resident threads is too much."""
    is_local = trace.requests["array"] == LOCAL
    lines, warps = unique(trace.touches_of(is_local)[0] >> 4), np.unique(trace.requests["warp"][is_local])
    resident_bytes = LINE_BYTES * len(lines) / max(len(warps), 1) * trace.warps_per_block * placement.wave_blocks
    return max(1 - constants.l2_reuse_bytes / max(resident_bytes, 1), 0)


def _l1_passes(trace: WarpTrace) -> Array:
    lines, which = np.unique(trace.requests["ptx_line"], return_inverse=True)
    known = np.array([trace.l1_passes.get(line, 0) for line in lines.tolist()])[which]
    of_bytes = [item.line for block in trace.basic_blocks for item in block if item.opcode.endswith(("s8", "u8"))]
    each = np.where((trace.requests["array"] == LOCAL) | np.isin(trace.requests["ptx_line"], of_bytes), 1, WMMA_PASSES)
    return np.where(
        known,
        np.maximum(known, trace.requests["width"] * trace.requests["lanes"] / LINE_BYTES),
        each * trace.requests["count"],
    )


def _leave_l1(trace: WarpTrace, placement: GridPlacement, bypasses: Array) -> tuple[Array, Array, Array]:
    """Returns the sectors and the lines that pass between the SM and L2, and the chance of waiting for some."""
    requests, weights = trace.requests, trace.request_weights
    touches, owners = trace.touches_of(np.ones(len(requests), bool))
    # Traced blocks lie far apart in the grid, as those of one SM do. They are replayed a wave at a time.
    together, waves = min(placement.resident, len(placement.order)), np.zeros(len(trace.weights), int)
    waves[placement.order] = np.arange(len(placement.order)) // together
    is_cached = (requests["verb"] != UPDATES) & ~bypasses & (weights > 0)  # A store goes on to L2 in any case.
    capacity, is_one_wave = placement.l1_bytes * together / placement.resident, placement.blocks_per_sm <= together
    in_step = len(trace.paths) if is_one_wave else trace.warps_per_block  # Only the first wave's blocks start together.
    groups = waves[trace.request_blocks]
    lookups = replay(trace, is_cached, groups, capacity, flushes=is_one_wave, burst=L1_BURST, warps_in_step=in_step)
    is_read = is_cached & (requests["verb"] == READS)
    sectors = np.where(is_read, lookups["missed_sectors"], np.bincount(owners, np.bitwise_count(touches & 15)))
    lines = np.where(is_read, lookups["missed_lines"], requests["count"]).astype(float)
    chances = ((lines > 0) | (lookups["is_in_flight"] != 0)).astype(float)
    for array, size_bytes in enumerate(trace.array_bytes):
        own = is_read & (requests["array"] == array)
        if array != LOCAL and size_bytes <= placement.l1_bytes / 2 and sectors[own].any():
            # Each SM fetches a small array once, however many blocks it runs.
            fetched = SECTOR_BYTES * (sectors[own] @ weights[own]) / placement.active_sms
            for values in (sectors, lines, chances):
                values[own] *= min(size_bytes / fetched, 1)
    return sectors, lines, chances


def _contend(
    trace: WarpTrace, placement: GridPlacement, constants: Constants, sectors: Array, address_cycles: Array
) -> Array:
    """A slice of L2 runs its atomics one after another, so the busiest sets a pace for them all.

    Returns each request's share of that slice's time. Those on one address are slower still.
    """
    weights = trace.request_weights
    is_atomic = (trace.requests["verb"] == UPDATES) & (weights > 0)
    if not is_atomic.any():
        return np.zeros(len(weights))
    touches, owners = trace.touches_of(is_atomic)
    blocks, block_count, counts = trace.request_blocks[owners], len(trace.weights), np.bitwise_count(touches & 15)
    each = (
        constants.atomic_sector_cycles * counts * (sectors / np.bincount(owners, counts, len(sectors)).clip(1))[owners]
    )

    # Blocks that run at one time may all want one place, and later ones another.
    phases = trace.places * min(placement.blocks // placement.wave_blocks, PHASES) // placement.blocks
    quorums = np.maximum(np.bincount(phases, trace.weights > 0, PHASES) / 4, 2)

    def busiest(places: Array, cycles: Array) -> float:
        """A place that only one traced block uses is taken to be that block's own."""
        places = np.unique(places, return_inverse=True)[1]
        loads, visitors = np.zeros((2, PHASES, places.max() + 1))
        visited, visitor = np.divmod(unique(places * block_count + blocks), block_count)
        np.add.at(visitors, (phases[visitor], visited), 1)
        np.add.at(loads, (phases[blocks], places), cycles * weights[owners])
        is_common = visitors.sum(axis=0) >= min(2, int(np.count_nonzero(trace.weights)))
        throughout = np.where(is_common, loads.sum(axis=0), np.bincount(places, cycles)).max()
        return float(max(throughout, (loads * (visitors >= quorums[:, None])).max(axis=1).sum()))

    on_one_address = address_cycles[owners] / trace.requests["count"][owners]
    longest = max(busiest((touches >> 4) // SLICE_LINES, each), busiest(touches, on_one_address))
    return np.bincount(owners, each, len(weights)) * longest / (each @ weights[owners])
