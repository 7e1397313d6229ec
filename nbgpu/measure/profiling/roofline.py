"""Where a launch stands between the two limits of a GPU: its memory's bandwidth and its arithmetic."""

from collections.abc import Mapping
from dataclasses import dataclass

from nbgpu.info import Info
from nbgpu.wording import figure


@dataclass(frozen=True)
class Roofline:
    flops: int
    requested_bytes: int  # All the global sectors that were asked for.
    footprint_bytes: int  # The same, but no more than each array's size in each direction: what perfect caches leave.
    peak_bandwidth: float  # In GB/s.
    peak_tflops: float | None  # For this mix of instructions. None if the GPU's is not known.
    unit: str  # What does most of the arithmetic, such as "fp32" or "tensor fp16".

    @property
    def intensity(self) -> float:
        """FLOPs for each byte requested."""
        return _ratio(self.flops, self.requested_bytes)

    @property
    def cached_intensity(self) -> float:
        """FLOPs for each byte of the footprint. What the memory really sees lies between the two intensities."""
        return _ratio(self.flops, self.footprint_bytes)

    @property
    def is_cacheable(self) -> bool:
        return self.requested_bytes >= 1.5 * self.footprint_bytes > 0

    @property
    def ridge(self) -> float | None:
        """The intensity from which arithmetic is the limit."""
        return None if self.peak_tflops is None else 1000 * self.peak_tflops / self.peak_bandwidth

    @property
    def bound(self) -> str | None:
        """Either "memory" or "compute", by `intensity`. None if there is no telling."""
        if self.ridge is None or not (self.flops or self.requested_bytes):
            return None
        return "memory" if self.intensity < self.ridge else "compute"

    def __str__(self) -> str:
        if not self.flops:
            return "no floating-point work" + (", so memory-bound" if self.requested_bytes else "")
        if not self.requested_bytes:
            return "no global memory traffic, so compute-bound"
        text = f"{figure(self.intensity)} FLOPs per byte requested"
        if self.is_cacheable:
            text += f" ({figure(self.cached_intensity)} if caches catch every repeat)"
        if self.ridge is None:
            return text
        caveat = " unless they do" if self.is_cacheable and self.intensity < self.ridge <= self.cached_intensity else ""
        return f"{text}; {self.unit} needs {figure(self.ridge)}, so {self.bound}-bound{caveat}"


def place_on_roofline(info: Info, units: Mapping[str, int], requested_bytes: int, footprint_bytes: int) -> Roofline:
    work = {unit: flops for unit, flops in units.items() if flops} or {"fp32": 1}
    peaks = _peaks(info)
    times = {unit: flops / peaks.get(unit, 1) for unit, flops in work.items()}
    slowest = max(times, key=times.__getitem__)
    # The units work side by side, so the one that takes longest sets the pace.
    peak = sum(work.values()) / times[slowest] if peaks.keys() >= work.keys() else None
    return Roofline(sum(units.values()), requested_bytes, footprint_bytes, info.peak_bandwidth, peak, slowest)


def _peaks(info: Info) -> dict[str, float]:
    if not (flops := info.flops):
        return {}
    # Only the GPUs for computing have double the rate for pairs of halves, and for doubles on tensor cores.
    doubling = 2 if flops.fp64 * 2 == flops.fp32 or info.compute == (7, 5) else 1
    peaks = {
        "fp64": flops.fp64,
        "fp32": flops.fp32,
        "fp16": flops.fp32 * (4 if info.compute == (8, 0) else 1 if info.compute == (10, 0) else doubling),
        "tensor fp64": flops.fp64 * (doubling if info.compute < (10, 0) else 1),
        "tensor tf32": flops.tf32,
        "tensor fp16": flops.fp16,
        "tensor fp8": 2 * flops.fp16,
    }
    return {unit: peak for unit, peak in peaks.items() if peak}


def _ratio(flops: int, size_bytes: int) -> float:
    return flops / size_bytes if size_bytes else float("inf") if flops else 0.0
