"""Puts into words what holds a kernel back, with the cure and the time that it would save.

The counts say whether there is waste, so a small launch shows it as a large one would. The model says what it costs
this launch, by running again without it.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from nbgpu.faults import Names
from nbgpu.measure.estimating.model import SHARED_BY_SMS, Model
from nbgpu.measure.profiling import access_findings
from nbgpu.measure.profiling.counter import Traffic
from nbgpu.measure.profiling.report import CYCLES_PER_INSTRUCTION, Finding, Profile
from nbgpu.sizes import SECTOR_BYTES, WARP_SIZE, warps_for

MOST_FINDINGS = 5
SLIGHT = 0.02  # Of the kernel's whole `cost`.
SHORT_WARP = 256  # In instructions.
CACHE_GAIN = 5  # About how much more the caches deliver than the memory behind them.
OCCUPANCY_CURES = {
    "registers": "Keep fewer values alive in each thread, or cap the registers with `__launch_bounds__`.",
    "shared memory": "Use smaller tiles, or more threads for each tile.",
    "blocks": "Use larger blocks, of 128 threads or more.",
    "warps": "Use blocks of 128 or 256 threads, which divide an SM evenly.",
    "barriers": "Use fewer named barriers.",
}


def find(profile: Profile, traffic: Sequence[Traffic], names: Names, model: Model) -> tuple[Finding, ...]:
    least_cost = SLIGHT * profile.totals.cost
    found = [
        *access_findings.find(traffic, names, model, profile.block_dim[0], least_cost),
        *_idle_lanes(profile, model, least_cost),
        *_resources(profile, model),
        *_small_grid(profile, model),
    ]
    return tuple(sorted(found, key=lambda finding: -(finding.saving_ms or 0))[:MOST_FINDINGS])


def _spread(model: Model, factor: float) -> float:
    """Returns what is gained if each SM has `factor` times the work, while L2 and DRAM have the same."""
    estimate, constants = model.estimate, model.constants
    round_trips_ms = 2e-3 * constants.dram_latency / constants.clock_mhz  # For the code, and then for some data.
    floor_ms = max(round_trips_ms, *(estimate.busy_ms.get(name, 0) for name in SHARED_BY_SMS))
    return max(estimate.running_ms - max(factor * estimate.running_ms, floor_ms), 0)


def _changed(model: Model, changed: Model) -> float:
    return max(model.estimate.milliseconds - changed.estimate.milliseconds, 0)


def _idle_lanes(profile: Profile, model: Model, least_cost: float) -> Iterator[Finding]:
    totals, threads = profile.totals, math.prod(profile.block_dim)
    lanes, cost = threads / warps_for(threads), CYCLES_PER_INSTRUCTION * totals.instructions
    if lanes < 0.8 * WARP_SIZE and cost * (1 - lanes / WARP_SIZE) >= least_cost:
        problem = f"A block size of {threads} leaves {1 - lanes / WARP_SIZE:.0%} of the lanes of its warps empty."
        cure = f"Use a multiple of {WARP_SIZE} threads."
        yield Finding("partial_warps", None, problem, cure, _spread(model, lanes / WARP_SIZE))
    # One thread that feeds the tensor cores or the copy engine is no waste.
    is_divergent = totals.divergent_branches and totals.active_lanes < 0.75 * lanes and not totals.tensor_flops
    if is_divergent and cost * (1 - totals.active_lanes / lanes) >= least_cost:
        line = max(profile.lines, key=lambda number: profile.lines[number].divergent_branches)
        problem = (
            f"Warps split here, and the average instruction has only {totals.active_lanes:.0f} of 32 lanes at work."
        )
        cure = "Let neighbouring threads take the same path, and give them equal amounts of work."
        yield Finding("divergence", line, problem, cure, _spread(model, totals.active_lanes / lanes))


def _resources(profile: Profile, model: Model) -> Iterator[Finding]:
    roofline, info, constants = profile.roofline, model.info, model.constants
    if profile.spill_bytes:
        problem = f"Its {profile.registers} registers are too few, so {profile.spill_bytes:,} bytes spill to memory."
        cure = "Loosen `__launch_bounds__`, unroll less, or give each thread a smaller tile."
        yield Finding("spills", None, problem, cure, model.saving_ms(lambda item: item.name in ("LDL", "STL"), 0))
    # Threads with much arithmetic on hand hide their own waits.
    is_busy = profile.totals.tensor_flops or (roofline.bound == "compute" and profile.occupancy >= 0.25)
    if (profile.occupancy < 0.5 or profile.limited_by == ("blocks",)) and not is_busy:
        limit = profile.limited_by[-1]
        problem = f"Occupancy is {profile.occupancy:.0%}, limited by {limit}, so few warps hide each other's waits."
        # Larger blocks are also fewer.
        interval = constants.block_start_cycles / (4 if limit == "blocks" else 1)
        fuller = dataclasses.replace(
            model,
            most_resident=round(model.most_resident / profile.occupancy),
            constants=dataclasses.replace(constants, block_start_cycles=interval),
        )
        yield Finding("occupancy", None, problem, OCCUPANCY_CURES[limit], _changed(model, fuller))
    repeats = profile.totals.ideal_sectors * SECTOR_BYTES / max(roofline.footprint_bytes, 1)
    is_starved = roofline.ridge is not None and roofline.intensity < roofline.ridge / CACHE_GAIN
    if repeats >= 8 and is_starved and not profile.totals.atomics:
        problem = f"It asks for each byte of its arrays {repeats:,.0f} times, and leaves it to the caches to notice."
        cure = "Load a tile once, into shared memory or registers, and use it for more results."
        yield Finding("reuse", None, problem, cure, model.saving_ms(lambda item: item.name == "LDG", 1 / repeats))
    if roofline.unit == "fp64" and roofline.bound == "compute" and info.flops:
        problem = f"Doubles set its pace, at 1/{info.flops.fp32 / info.flops.fp64:.0f} of the rate of floats."
        cure = "If floats would do, check for literals such as `0.5` in place of `0.5f`."
        quicker = dataclasses.replace(constants, fp64_cycles=constants.fp32_cycles)
        yield Finding(
            "double_precision", None, problem, cure, _changed(model, dataclasses.replace(model, constants=quicker))
        )


def _small_grid(profile: Profile, model: Model) -> Iterator[Finding]:
    if (share := profile.total_blocks / model.info.sm_count) < 0.75:
        problem = f"The grid has work for only {profile.total_blocks} of the {model.info.sm_count} SMs."
        cure = "Split the work over more blocks, if there is enough of it."
        # Threads that do so little have no work to share out.
        warps = profile.total_blocks * warps_for(math.prod(profile.block_dim))
        is_divisible = profile.totals.instructions > SHORT_WARP * warps
        yield Finding("small_grid", None, problem, cure, _spread(model, share) if is_divisible else 0)
