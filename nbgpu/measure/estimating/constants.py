"""The model's constants for each GPU. `measure/calibration` measures them."""

import dataclasses
import functools
import json
import re
from pathlib import Path

from nbgpu.compiler import cache
from nbgpu.info import Info

SHIPPED = Path(__file__).parent / "gpus"
REFERENCE = "H100"  # Other models are scaled from it.


@dataclasses.dataclass(frozen=True)
class Constants:
    """Latencies are in cycles, and `_cycles` is how long one warp's instruction occupies a pipe or a unit."""

    clock_mhz: float
    launch_us: float  # Of an empty kernel, between two events.
    drain_us: float  # What a grid that fills the GPU adds: to reach every SM, and for its last stores to land.
    block_start_cycles: float  # For each block of the grid, whichever SM takes it.
    block_latency: float  # From a block's end until another runs in its place.
    branch_latency: float  # Of a branch that is taken, beyond its stall.
    return_latency: float  # Beyond a branch's.
    divergence_latency: float  # For each path that a branch adds.
    instruction_cache_bytes: float
    fetch_cycles: float  # These two are for each instruction of code that does not fit there.
    fetch_latency: float

    # A scheduler's pipes.
    fp32_cycles: float
    multiply_cycles: float
    logic_cycles: float
    fp16_cycles: float
    fp64_cycles: float
    special_cycles: float
    constant_cycles: float  # For each address.
    special_latency: float
    constant_latency: float
    uniform_cache_lines: float  # Of constant memory, for reads at an index in a uniform register.
    uniform_miss_latency: float
    uniform_miss_cycles: float  # When warps evict each other's lines.
    mma_flops: float  # These three are for each cycle.
    mma_fp64_flops: float
    wgmma_flops: float
    mma_least_cycles: float
    wgmma_latency: float

    # An SM's units.
    barrier_cycles: float
    barrier_latency: float
    match_cycles: float  # For each distinct value.
    shuffle_cycles: float
    shuffle_latency: float
    shared_latency: float
    shared_atomic_cycles: float  # For each pass.
    shared_loop_latency: float  # Of each round of an atomic that is a loop.
    l1_latency: float
    l1_line_cycles: float  # To look one line up.
    port_in_bytes: float  # For each cycle, as are all the rates below.
    port_out_bytes: float
    bulk_copy_bytes: float
    port_in_lines: float
    port_out_lines: float

    # What all SMs share.
    l2_latency: float
    l2_read_bytes: float
    l2_bulk_bytes: float  # Read by bulk copies.
    l2_write_bytes: float
    l2_read_lines: float
    l2_write_lines: float
    l2_atomic_sectors: float
    l2_reuse_bytes: float  # What L2 holds of data that all SMs read.
    l2_dirty_bytes: float  # What a cold L2 has yet to write out.
    atomic_latency: float  # Beyond a load's.
    atomic_sector_cycles: float  # In one slice of L2.
    atomic_integer_cycles: float  # These two are on one address.
    atomic_float_cycles: float
    dram_latency: float
    dram_loaded_latency: float  # What is added when DRAM is always busy.
    latency_spread: float  # The scale of its random part, as a fraction.
    dram_bytes: float
    dram_copy_bytes: float  # With as many writes as reads.
    dram_line_bytes: float  # What a line costs at least, however little of it moves.

    is_calibrated: bool = True


def path_for(info: Info, folder: Path | None = None) -> Path:
    """By default, returns where `nbgpu calibrate` leaves a GPU's constants."""
    name = re.sub(r"\W+", "_", info.model if info.flops else f"{info.name} {info.sm_count}")
    return (folder or cache.directory() / "gpus") / f"{name}.json"


def constants_for(info: Info) -> Constants:
    """The user's own measurements come first."""
    return _read(path_for(info)) or _read(path_for(info, SHIPPED)) or _scaled(info)


def _read(path: Path) -> Constants | None:
    try:
        return Constants(**json.loads(path.read_text()))
    except (OSError, ValueError, TypeError):  # There is none, or another version wrote it.
        return None


@functools.cache
def _reference() -> tuple[Constants, Info]:
    info = Info.from_name(REFERENCE)
    return Constants(**json.loads(path_for(info, SHIPPED).read_text())), info


def _scaled(info: Info) -> Constants:
    """Keeps the latencies in cycles, and the share of each peak that is reached."""
    known, model = _reference()
    flops, known_flops = info.flops or model.flops, model.flops
    assert flops and known_flops
    fp32_cycles = 2 if info.compute in ((7, 5), (8, 0)) else 1
    sm_speed = info.sm_count / model.sm_count if info.flops else 1
    clock = flops.fp32 / known_flops.fp32 * fp32_cycles / sm_speed
    tensor_flops = known.wgmma_flops * flops.fp16 / known_flops.fp16 / sm_speed / clock
    sms, bandwidth = info.sm_count / model.sm_count, info.peak_bandwidth / model.peak_bandwidth / clock
    factors = {
        "clock_mhz": clock,
        "fp32_cycles": fp32_cycles,
        "fp64_cycles": fp32_cycles * flops.fp32 / flops.fp64 / 2,
        "mma_fp64_flops": 2 * flops.fp64 / flops.fp32 / fp32_cycles,
        **dict.fromkeys(("l2_read_bytes", "l2_write_bytes", "l2_read_lines", "l2_write_lines"), sms),
        **dict.fromkeys(("l2_bulk_bytes", "l2_atomic_sectors"), sms),
        **dict.fromkeys(("l2_reuse_bytes", "l2_dirty_bytes"), info.l2_bytes / model.l2_bytes),
        **dict.fromkeys(("dram_bytes", "dram_copy_bytes"), bandwidth),
    }
    fields = dataclasses.asdict(known) | {name: factor * getattr(known, name) for name, factor in factors.items()}
    # Where there is a `wgmma` or a `tcgen05`, only that reaches the peak.
    mma_flops = known.mma_flops if 9 <= info.compute[0] < 12 else tensor_flops
    return dataclasses.replace(Constants(**fields), mma_flops=mma_flops, wgmma_flops=tensor_flops, is_calibrated=False)
