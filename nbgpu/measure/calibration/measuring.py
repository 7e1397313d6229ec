"""Launches the microbenchmarks, and works the constants out from their times."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nbgpu.errors import DeviceError
from nbgpu.info import Info
from nbgpu.measure.bench import bench
from nbgpu.measure.estimating.constants import Constants, constants_for, path_for
from nbgpu.measure.estimating.multiprocessor import SCHEDULERS
from nbgpu.runtime.context import context
from nbgpu.runtime.module import compile
from nbgpu.sizes import SECTOR_BYTES, WARP_SIZE

MI = 1 << 20
UNROLLED = 32  # As in probes.cu.
ADDRESS_CYCLES = 6  # In a chain of loads, from a result to the next load's issue.
CODE_KIBIBYTES = (15, 31, 47, 63, 127)  # As in probes.cu.
LOOP_STALLS, CALL_STALLS = 23, 38  # In the machine code of `branch`, and of `call`.
EMPTY_WARP_CYCLES = 15
RUNS = 9


class Probe(NamedTuple):
    """A launch of one of the kernels in probes.cu."""

    kernel: str
    blocks: int = 1
    threads: int = WARP_SIZE
    rounds: int = 0
    a: int = 0
    b: int = 0
    is_cold: bool = False
    words: int = 1 << 16  # In its array.
    shared_bytes: int = 0


Stopwatch = Callable[[Probe], float]  # Gives microseconds.


def calibrate(folder: Path | None = None) -> Path:
    """Measures the session's GPU, and returns the file that now holds its constants."""
    device = context()
    if not device.backend.can_time:
        raise DeviceError("calibrating needs a GPU, and the session's device is the simulator")
    module = compile(Path(__file__).with_name("probes.cu"))
    zeros = functools.lru_cache(maxsize=2)(lambda words: device.to_device(np.zeros(words, np.uint32)))

    def time(probe: Probe) -> float:
        launch = {"grid_dim": probe.blocks, "block_dim": probe.threads, "shared_mem_bytes": probe.shared_bytes}
        kernel = functools.partial(module[probe.kernel], zeros(probe.words), probe.rounds, probe.a, probe.b, **launch)
        return 1000 * (bench(kernel, cold=probe.is_cold, runs=RUNS, count=False, check="never").median_ms or 0)

    return save(work_out(device.info, time), path_for(device.info, folder))


def save(constants: Constants, path: Path) -> Path:
    fields = {name: float(f"{value:.4g}") for name, value in vars(constants).items() if name != "is_calibrated"}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(fields, indent=1) + "\n")
    return path


def work_out(info: Info, stopwatch: Stopwatch) -> Constants:
    """What this GPU has no instruction for keeps the value that it had."""
    meter = _Meter(info, stopwatch)
    groups = (_launches, _control_flow, _pipes, _uniform_cache, _tensor_cores, _sm_units, _l2, _dram)
    fields = {name: max(value, 0) for group in groups for name, value in group(meter).items()}
    return dataclasses.replace(constants_for(info), **fields, is_calibrated=True)


class _Meter:
    def __init__(self, info: Info, stopwatch: Stopwatch) -> None:
        self.info, self.sms, self.time = info, info.sm_count, functools.cache(stopwatch)
        long, short = 1_000_000, 100_000
        self.clock_mhz = (long - short) / (
            self.time(Probe("spin", rounds=long)) - self.time(Probe("spin", rounds=short))
        )

    def cycles(self, probe: Probe) -> float:
        """Beyond those of an empty kernel."""
        return (self.time(probe) - self.time(Probe("empty", is_cold=probe.is_cold))) * self.clock_mhz

    def each(self, probe: Probe) -> float:
        """Returns the cycles for each operation of a warp, in a kernel that has `UNROLLED` in a round."""
        return self.cycles(probe) / probe.rounds / UNROLLED

    def latency(self, name: str, rounds: int = 200, a: int = 0) -> float:
        return self.each(Probe(f"{name}_latency", rounds=rounds, a=a))

    def interval(self, name: str, rounds: int = 100, a: int = 0, threads: int = 1024) -> float:
        """Returns the cycles from one warp's operation to the next one's, in an SM that is full of them."""
        return self.each(Probe(f"{name}_rate", self.sms, threads, rounds, a)) / (threads / WARP_SIZE)

    def rate(self, probe: Probe) -> float:
        """Returns the accesses of threads in each cycle."""
        return probe.blocks * probe.threads * probe.rounds / self.cycles(probe)

    def chase(self, kernel: str = "l2_latency", a: int = 1, *, is_cold: bool = False) -> float:
        return self.each(Probe(kernel, rounds=20, a=a, b=1056, is_cold=is_cold, words=MI))


def _launches(meter: _Meter) -> dict[str, float]:
    many, alone = 1000 * meter.sms, meter.info.max_shared_bytes_per_block * 7 // 8
    return {
        "clock_mhz": meter.clock_mhz,
        "launch_us": meter.time(Probe("empty", is_cold=True)),
        "block_start_cycles": meter.cycles(Probe("empty", many)) / many,
        "block_latency": meter.cycles(Probe("empty", 100 * meter.sms, 256, shared_bytes=alone)) / 100
        - EMPTY_WARP_CYCLES,
    }


def _control_flow(meter: _Meter) -> dict[str, float]:
    def each_round(kernel: str, a: int = 0, b: int = 0, threads: int = WARP_SIZE, rounds: int = 2000) -> float:
        return meter.cycles(Probe(kernel, meter.sms, threads, rounds, a, b)) / rounds

    def each_instruction(kibibytes: int, warps: int = 1) -> float:
        return each_round(f"code_{kibibytes}", threads=warps * WARP_SIZE, rounds=32) / (64 * kibibytes)

    branch_latency, fitting = each_round("branch") - LOOP_STALLS, each_instruction(CODE_KIBIBYTES[0])
    return {
        "branch_latency": branch_latency,
        "return_latency": each_round("call") - CALL_STALLS - 3 * branch_latency,
        "divergence_latency": (each_round("diverge", a=7) - each_round("diverge", b=7)) / 7,
        "instruction_cache_bytes": max(n + 1 for n in CODE_KIBIBYTES if each_instruction(n) < 1.5 * fitting) << 10,
        "fetch_cycles": max(each_instruction(CODE_KIBIBYTES[-1], 4 * SCHEDULERS) / 4, 1),
        "fetch_latency": each_instruction(CODE_KIBIBYTES[-1]),
    }


def _pipes(meter: _Meter) -> dict[str, float]:
    # A pipe takes whole cycles. The fraction is the loop's.
    names = ("fp32", "multiply", "logic", "fp16", "fp64", "special")
    cycles = {f"{name}_cycles": float(round(SCHEDULERS * meter.interval(name))) for name in names}
    return cycles | {
        "special_latency": meter.latency("special") - cycles["special_cycles"],
        "constant_cycles": round(SCHEDULERS * meter.interval("constant", 5, a=1) / WARP_SIZE),
        "constant_latency": meter.latency("constant", 100) - 3 * ADDRESS_CYCLES,
    }


def _uniform_cache(meter: _Meter) -> dict[str, float]:
    def cycles(lines: int, blocks: int = 1) -> float:
        return meter.cycles(Probe("uniform_table", blocks, WARP_SIZE, 1000, lines, 7)) / 1000

    most, warps = 64, meter.info.max_blocks_per_multiprocessor // SCHEDULERS  # In the table; and for each scheduler.
    latency = cycles(most // 2) - cycles(1)
    lines = max(lines for lines in (1, 2, 4, 8, 16) if cycles(lines) - cycles(1) <= abs(latency) / 2)
    misses = 8 * warps * (1 - lines / most)  # A line takes eight reads.
    crowded = cycles(most, SCHEDULERS * warps * meter.sms) / misses
    return {"uniform_cache_lines": lines, "uniform_miss_latency": latency, "uniform_miss_cycles": crowded}


def _tensor_cores(meter: _Meter) -> dict[str, float]:
    def cycles(name: str) -> float:
        return SCHEDULERS * meter.interval(name, threads=512)

    fields = {"mma_least_cycles": cycles("mma_shallow"), "mma_flops": 2 * 16 * 8 * 8 / cycles("mma_shallow")}
    if meter.info.compute >= (8, 0):
        fields |= {"mma_flops": 2 * 16 * 8 * 16 / cycles("mma"), "mma_fp64_flops": 2 * 8 * 8 * 4 / cycles("mma_fp64")}
    if meter.info.compute == (9, 0):
        products = 100 * 8 * 3  # Rounds, products in a round, and warpgroups.
        each = meter.cycles(Probe("wgmma_rate", meter.sms, 384, 100)) / products
        fields["wgmma_flops"] = 2 * 64 * 128 * 16 / SCHEDULERS / each
        fields["wgmma_latency"] = meter.cycles(Probe("wgmma_latency", 1, 128, 1000)) / 1000 - each / 2
    return fields


def _sm_units(meter: _Meter) -> dict[str, float]:
    one_warp, eight_warps = meter.latency("barrier"), meter.each(Probe("barrier_latency", 1, 256, 200))
    barrier_cycles = (eight_warps - one_warp) / 7
    return {
        "barrier_cycles": barrier_cycles,
        "barrier_latency": one_warp - barrier_cycles,
        "match_cycles": meter.interval("match", 5) / WARP_SIZE,
        "shuffle_cycles": meter.interval("shuffle"),
        "shuffle_latency": meter.latency("shuffle") - meter.interval("shuffle"),
        "shared_latency": meter.latency("shared", 100, a=4) - ADDRESS_CYCLES - 1,
        "shared_atomic_cycles": meter.interval("shared_atomic", 10) / WARP_SIZE,
        "shared_loop_latency": meter.latency("shared_float_atomic", 5) / WARP_SIZE,
        "l1_latency": meter.latency("l1", 100, a=1) - ADDRESS_CYCLES - 1,
        "l1_line_cycles": meter.interval("l1", 20, a=33) / WARP_SIZE,  # Each lane has its own line, and its own bank.
        "port_in_bytes": 16 * meter.rate(Probe("read_wide", 1, 1024, 1024, 1, MI // 4 - 1, words=MI)),
        "port_out_bytes": 16 * meter.rate(Probe("write_wide", 1, 1024, 1024, 1, MI // 4 - 1, words=MI)),
        "port_in_lines": meter.rate(Probe("read", 1, 1024, 128, 0, 2 * MI - 1, words=2 * MI)),
        "port_out_lines": meter.rate(Probe("write", 1, 1024, 128, 0, 2 * MI - 1, words=2 * MI)),
    }


def _l2(meter: _Meter) -> dict[str, float]:
    words = min(2 * MI, 1 << (meter.info.l2_bytes // 16).bit_length() - 1)  # They fit well.
    blocks, latency = 2 * meter.sms, meter.chase()

    def sweep(kernel: str, rounds: int, a: int, elements: int, words: int = words) -> float:
        return meter.rate(Probe(kernel, blocks, 1024, rounds, a, elements - 1, words=words))

    fields = {
        "l2_latency": latency - ADDRESS_CYCLES - 2,
        "l2_read_bytes": 16 * sweep("read_wide", 64, 1, words // 4),
        "l2_write_bytes": 16 * sweep("write_wide", 64, 1, words // 4),
        "l2_read_lines": sweep("read", 32, 0, words),
        "l2_write_lines": sweep("write", 32, 0, words),
        "l2_atomic_sectors": sweep("add", 8, 0, words // 2, words // 2),
        "atomic_latency": meter.latency("atomic", 20, a=1) - latency,
        "atomic_sector_cycles": SECTOR_BYTES / 4 / sweep("add_integer", 4, 1, WARP_SIZE, 1 << 16),
        "atomic_integer_cycles": 1 / meter.rate(Probe("add_integer", blocks, 256, 1, 1, 0)),
        "atomic_float_cycles": 1 / meter.rate(Probe("add", blocks, 256, 1, 1, 0)),
    }
    if meter.info.compute >= (9, 0):
        large, small = (
            Probe("bulk_copy", 1, 1, rounds, a, MI - 1, words=MI) for rounds, a in ((100, 8192), (500, 256))
        )
        extra_cycles = meter.cycles(large) / large.rounds - meter.cycles(small) / small.rounds
        fields["l2_bulk_bytes"] = 4 * large.a * meter.rate(large._replace(blocks=4 * meter.sms, rounds=40))
        fields["bulk_copy_bytes"] = 4 * (large.a - small.a) / extra_cycles
    return fields


def _dram(meter: _Meter) -> dict[str, float]:
    def stream(kernel: str, mebibytes: int) -> float:
        count = mebibytes * MI // 16
        return meter.cycles(
            Probe(kernel, count // 512, 256, 2, 1, count - 1, True, count * (8 if "copy" in kernel else 4))
        )

    latency, slowest_of_32 = meter.chase(is_cold=True), meter.chase(a=WARP_SIZE, is_cold=True)
    read_bytes = 384 * MI / (stream("read_wide", 512) - stream("read_wide", 128))
    dirty_bytes = (stream("read_wide", 512) - 2 * latency) * read_bytes - 512 * MI
    scattered = Probe("read", 1024, 1024, 4, 0, 64 * MI - 1, True, 64 * MI)
    line_bytes = (meter.cycles(scattered) * read_bytes - dirty_bytes) / (4 * MI)
    # Reads at random from an array larger than L2 take as long as the ones that miss.
    words = 1 << (meter.info.l2_bytes // 4).bit_length()
    miss_rate = read_bytes / line_bytes / meter.rate(Probe("read", 2 * meter.sms, 1024, 64, 0, words - 1, words=words))
    # With few warps, each round takes as long as DRAM's latency makes it.
    light, heavy = (
        Probe("read_wide", meter.sms, threads, 16384 // threads, 1, 4 * MI - 1, True, 16 * MI) for threads in (32, 128)
    )
    light_load, heavy_load = (1.5 * 16 * meter.rate(probe) / read_bytes for probe in (light, heavy))
    slowdown = meter.cycles(heavy) / heavy.rounds / (meter.cycles(light) / light.rounds) - 1
    return {
        "dram_loaded_latency": latency * slowdown / (heavy_load - light_load * (1 + slowdown)),
        "drain_us": (stream("write_wide", 1) - MI / read_bytes) / meter.clock_mhz,
        "dram_latency": latency - ADDRESS_CYCLES - 2,
        # The slowest of n is about log(n) scales slower than the average. Each line also takes two cycles in L1.
        "latency_spread": (slowest_of_32 - 2 * WARP_SIZE - latency) / latency / math.log(WARP_SIZE),
        "dram_bytes": read_bytes,
        "dram_copy_bytes": 2 * 384 * MI / (stream("copy_wide", 512) - stream("copy_wide", 128)),
        "dram_line_bytes": line_bytes,
        "l2_dirty_bytes": dirty_bytes,
        "l2_reuse_bytes": float(np.clip(4 * words * (1 - miss_rate), meter.info.l2_bytes / 4, meter.info.l2_bytes)),
    }
