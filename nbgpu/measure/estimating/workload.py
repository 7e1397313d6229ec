"""Makes the stream of operations that each traced warp runs.

Every running of an instruction shares one operation, unless it goes beyond the SM or signals an mbarrier. Those get a
copy each, which holds what that very request cost.
"""

import collections
from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.measure.estimating import fetching, operations
from nbgpu.measure.estimating.alignment import Aligner
from nbgpu.measure.estimating.constants import Constants
from nbgpu.measure.estimating.machine_code import NO_SCOREBOARD, MachineCode
from nbgpu.measure.estimating.multiprocessor import MBARRIERS, OperationKind, Workload
from nbgpu.measure.estimating.placement import GridPlacement
from nbgpu.measure.estimating.requests import RequestCosts, cost_requests, spill_cycles
from nbgpu.measure.estimating.trace import LOCAL, WarpTrace
from nbgpu.sizes import WARP_SIZE

ACCESSES = (*operations.GLOBAL_ACCESSES, *operations.BULK_COPIES)
MOST_BURST = 32  # Of requests. Even a warp that never waits must let the others have a turn.
SIGNALLERS = ("SYNCS", "UTMALDG", "UBLKCP", "UTCBAR", "ARRIVES", "STAS", "REDAS")


class Streams(NamedTuple):
    """The traced warps' paths through the machine code, end to end."""

    instructions: Array
    steps: Array
    starts: Array


def align(code: MachineCode, trace: WarpTrace) -> Streams:
    aligner = Aligner(code, trace.basic_blocks)
    paths = list(map(aligner.align, trace.paths, trace.lanes))
    instructions, steps = map(np.concatenate, zip(*paths))
    return Streams(instructions, steps, np.cumsum([0, *(len(path.steps) for path in paths)]))


def make_workload(
    code: MachineCode, streams: Streams, trace: WarpTrace, placement: GridPlacement, constants: Constants
) -> Workload:
    common = operations.describe(code, trace, constants)
    counts = np.bincount(streams.instructions, minlength=len(code.instructions))
    fetching.add_instruction_misses(common, code, counts, constants)
    fetching.add_constant_misses(common, code, trace, placement, constants)
    is_guarded = np.array([instruction.is_guarded for instruction in code.instructions])
    is_shared = np.array([instruction.name in operations.SHARED_ACCESSES for instruction in code.instructions])
    common["unit_cycles"][is_guarded & is_shared] *= _activity(code, counts, trace)[is_guarded & is_shared, None]
    names = np.array([instruction.name for instruction in code.instructions])
    ptx_lines = np.array([instruction.ptx_line for instruction in code.instructions])
    local_lines = trace.requests["ptx_line"][trace.requests["array"] == LOCAL]
    is_spill = np.isin(names, ("LDL", "STL")) & ~np.isin(ptx_lines, local_lines)  # The PTX knows nothing of it.
    widths = np.array([operations.width_of(item) * (item.name == "STL") for item in code.instructions])
    common["unit_cycles"] += spill_cycles(WARP_SIZE * widths * is_spill, placement, constants)
    is_access = np.isin(names, ACCESSES) & ~is_spill
    is_signaller = np.isin(names, SIGNALLERS)
    places = np.flatnonzero((is_access | is_signaller)[streams.instructions])
    origins = streams.instructions[places]
    own = common[origins]
    runs = Runs(
        np.searchsorted(streams.starts, places, "right") - 1,
        ptx_lines[origins],
        streams.steps[places],
        (is_guarded | is_signaller)[origins],
    )
    if len(trace.requests):
        is_global = np.isin(ptx_lines, trace.requests["ptx_line"]) & ~np.isin(ptx_lines, list(trace.shared_costs))
        is_traced = is_global | (names == "LDGSTS")
        costs = cost_requests(code, trace, placement, constants, _burst(code, counts))
        _add_requests(own, *_match(runs, is_access[origins], trace.requests), costs, is_traced)
    if len(trace.signals):
        _add_signals(own, _match(runs, is_signaller[origins], trace.signals)[0], trace)
    table, stream = np.concatenate([common, own]), streams.instructions.astype(np.uint32)
    table["is_access"] = table["unit_cycles"].any(axis=1)
    stream[places] = len(common) + np.arange(len(places))
    return Workload(
        table,
        stream,
        streams.starts,
        trace.warps_per_block,
        placement.resident,
        constants.block_start_cycles * placement.active_sms,
        constants.block_latency,
        constants.branch_latency,
        constants.dram_loaded_latency,
    )


def _burst(code: MachineCode, counts: Array) -> float:
    """Returns how many requests the average warp makes before it must wait for one, or at a barrier."""
    requests = waits = pending = 0
    # The second time round, a loop's start meets the scoreboards that its end left pending.
    for item, count in [*zip(code.instructions, counts.tolist())] * 2:
        if count and (item.wait_mask & pending or item.name in ("BAR", "DEPBAR", "SYNCS")):
            pending = 0
        if count and item.name in ACCESSES:
            requests, waits = requests + count, waits + count * (pending == 0)
            pending |= 1 << item.write_scoreboard
    return min(requests / waits, MOST_BURST) if waits else 1


def _activity(code: MachineCode, counts: Array, trace: WarpTrace) -> Array:
    """Returns, for each instruction, how often its guard lets any lane through."""
    visits = np.bincount(np.concatenate(trace.paths), minlength=len(trace.basic_blocks)).tolist()
    ptx_runs = {item.line: count for block, count in zip(trace.basic_blocks, visits) for item in block}
    runs = collections.Counter[tuple[int, str]]()
    for item, count in zip(code.instructions, counts.tolist()):
        runs[item.ptx_line, item.name] += count
    return np.array(
        [min(ptx_runs.get(item.ptx_line, 0) / max(runs[item.ptx_line, item.name], 1), 1) for item in code.instructions]
    )


class Runs(NamedTuple):
    """Runnings of machine instructions."""

    warps: Array
    ptx_lines: Array
    steps: Array
    may_be_idle: Array  # A guard may have kept it from doing anything.


def _match(runs: Runs, is_chosen: Array, events: Array) -> tuple[Array, Array]:
    """Pairs runs with the events of the same warp and PTX line. Returns each run's event or -1, and its share of that.

    There may be more runs because a guard kept some idle, or because the assembler split the instruction.
    """
    line_count = int(max(runs.ptx_lines.max(initial=0), events["ptx_line"].max())) + 1
    run_keys = runs.warps * line_count + runs.ptx_lines
    event_keys = events["warp"].astype(np.int64) * line_count + events["ptx_line"]
    run_order = np.flatnonzero(is_chosen)[np.argsort(run_keys[is_chosen], kind="stable")]
    event_order = np.argsort(event_keys, kind="stable")
    run_keys, event_keys = run_keys[run_order], event_keys[event_order]
    run_firsts, run_ends, event_firsts, event_ends = (
        np.searchsorted(keys, run_keys, side) for keys in (run_keys, event_keys) for side in ("left", "right")
    )
    shares = (event_ends - event_firsts) / (run_ends - run_firsts)
    found = np.where(
        shares > 0, event_firsts + ((np.arange(len(run_keys)) - run_firsts + 0.5) * shares).astype(int), -1
    )

    is_sparse = runs.may_be_idle[run_order][run_firsts] & (shares < 1)
    if len(sparse := np.flatnonzero(np.isin(event_keys, run_keys[is_sparse]))):
        # Each event takes the first run that its step allows, and that no earlier event has taken.
        span, keys = int(runs.steps.max()) + 1, event_keys[sparse]
        earliest = np.searchsorted(
            run_keys * span + runs.steps[run_order], keys * span + events["step"][event_order[sparse]]
        )
        later = np.searchsorted(keys, keys, "right") - np.arange(len(keys))
        latest = np.searchsorted(run_keys, keys, "right") - later
        taken = np.maximum.accumulate(np.minimum(earliest, latest) - np.arange(len(keys))) + np.arange(len(keys))
        found[is_sparse], shares[is_sparse] = -1, 1
        found[taken] = sparse
    matches, all_shares = np.full(len(is_chosen), -1), np.zeros(len(is_chosen))
    matches[run_order], all_shares[run_order] = np.where(found < 0, -1, event_order[found]), shares
    return matches, all_shares


def _add_requests(own: Array, matches: Array, shares: Array, costs: RequestCosts, is_traced: Array) -> None:
    """`is_traced` tells the machine instructions that have requests."""
    is_idle, is_active = (matches < 0) & is_traced[own["origin"]], matches >= 0
    own["unit_cycles"][is_idle], own["latency"][is_idle] = 0, 0
    own["unit_cycles"][is_active] = costs.unit_cycles[matches[is_active]] * shares[is_active, None]
    own["latency"][is_active] = costs.latencies[matches[is_active]]
    own["reaches_dram"][is_active] = costs.reaches_dram[matches[is_active]]


def _add_signals(own: Array, matches: Array, trace: WarpTrace) -> None:
    """A wait ends once its mbarrier has had all the signals that came before it in the trace."""
    signals, is_active = trace.signals, matches >= 0
    is_signal = np.isin(np.arange(len(signals)), matches) & (signals["is_wait"] == 0)
    numbers = np.unique(signals["address"], return_inverse=True)[1] % MBARRIERS
    keys = signals["warp"] // trace.warps_per_block * MBARRIERS + numbers
    order, amounts = np.argsort(keys, kind="stable"), np.zeros(len(signals), int)
    earlier = np.cumsum(is_signal[order]) - is_signal[order]
    amounts[order] = earlier - earlier[np.searchsorted(keys[order], keys[order])]
    chosen = matches[is_active]
    own["kind"][is_active] = np.where(signals["is_wait"][chosen], OperationKind.AWAIT, OperationKind.SIGNAL)
    own["target"][is_active], own["amount"][is_active] = numbers[chosen], amounts[chosen]
    # The thread that starts a copy does not wait for it.
    own["write_scoreboard"][(own["kind"] == OperationKind.SIGNAL) & own["unit_cycles"].any(axis=1)] = NO_SCOREBOARD
