"""What `bench` returns."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nbgpu.errors import ArgumentError
from nbgpu.measure.estimating.result import UNCALIBRATED, Estimate
from nbgpu.wording import aligned, duration, estimated, figure

NO_GPU = "no GPU, so each ran once on the simulator, untimed. Only a kernel's launch can be estimated."
SAMPLED = "; of a large launch only a sample ran"
INCLUDES_HOST = "includes the host's time: the call waits for the GPU, or uses a stream of its own"


def spread_of(samples: tuple[float, ...]) -> float:
    """Half the width of the range that holds the middle half."""
    low, _, high = statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else (0, 0, 0)
    return (high - low) / 2


@dataclass(frozen=True)
class Timing:
    """One contestant at one size. Without a GPU it has no samples, and all that is measured is None."""

    name: str
    size: Any = None
    samples_ms: tuple[float, ...] = field(default=(), repr=False)
    includes_host: bool = False
    bytes_moved: float | None = None
    flops: float | None = None
    is_counted: bool = False  # By `profile`, where the user gave neither of the two above.
    precision: str = "fp32"
    peak_bandwidth: float | None = None
    peak_tflops: float | None = None
    estimate: Estimate | None = None  # Only without a GPU.
    is_sampled: bool = False  # The estimate ran a sample of its blocks, and nothing ran them all.

    @property
    def estimate_ms(self) -> float | None:
        return self.estimate.milliseconds if self.estimate else None

    @property
    def milliseconds(self) -> float | None:
        """The measured time if there is one, and else the estimate: for code that compares rows on any device."""
        return self.median_ms or self.estimate_ms

    @property
    def median_ms(self) -> float | None:
        return statistics.median(self.samples_ms) if self.samples_ms else None

    @property
    def spread_ms(self) -> float | None:
        """Half the width of the range that holds the middle half of the runs."""
        return spread_of(self.samples_ms) if self.samples_ms else None

    @property
    def bandwidth(self) -> float | None:
        """In GB/s."""
        return self.bytes_moved / self.median_ms / 1e6 if self.bytes_moved and self.median_ms else None

    @property
    def tflops(self) -> float | None:
        """In TFLOP/s."""
        return self.flops / self.median_ms / 1e9 if self.flops and self.median_ms else None

    @property
    def label(self) -> str:
        size = f"{self.size:,}" if isinstance(self.size, int) else self.size
        return self.name if self.size is None else f"{self.name} at {size}"


@dataclass(frozen=True, repr=False)
class Benchmark:
    """The rows of a comparison: `result["name"]`, `result["name", size]` or `result[0]`."""

    rows: tuple[Timing, ...]
    device: str | None  # None where nothing could be timed.
    is_cold: bool = True
    model: str = ""  # The GPU that any estimates are for.

    def __iter__(self) -> Iterator[Timing]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: Any) -> Timing:
        if isinstance(key, int):
            return self.rows[key]
        for row in self.rows:
            if key == (row.name if row.size is None else (row.name, row.size)):
                return row
        raise KeyError(f"{key!r} is none of {', '.join(row.label for row in self.rows)}")

    @property
    def median_ms(self) -> float | None:
        return self._only.median_ms

    @property
    def estimate_ms(self) -> float | None:
        return self._only.estimate_ms

    @property
    def spread_ms(self) -> float | None:
        return self._only.spread_ms

    @property
    def bandwidth(self) -> float | None:
        return self._only.bandwidth

    @property
    def tflops(self) -> float | None:
        return self._only.tflops

    @property
    def _only(self) -> Timing:
        if len(self.rows) != 1:
            raise ArgumentError(f"this result has {len(self.rows)} rows\n  Pick one first, as in result[0].median_ms.")
        return self.rows[0]

    @property
    def summary(self) -> str:
        if estimate := next((row.estimate for row in self.rows if row.estimate), None):
            caveat = "" if estimate.is_calibrated else f" ({UNCALIBRATED})"
            sampled = SAMPLED * any(row.is_sampled for row in self.rows)
            return f"no GPU, so these are estimates for the {self.model} with a cold L2{caveat}{sampled}"
        if self.device is None:
            return NO_GPU
        counted = "; bytes and FLOPs counted by nbgpu.profile" if any(row.is_counted for row in self.rows) else ""
        return f"{self.device}, {'cold' if self.is_cold else 'warm'} L2, median ± half the middle range{counted}"

    def fields(self, row: Timing) -> dict[str, str]:
        """Returns what there is to say of a row, by heading."""
        if not row.milliseconds:
            return {"time": "no GPU"}
        fields = {"time": estimated(row.estimate.time) if row.estimate else duration(row.milliseconds, row.spread_ms)}
        rivals = [other.milliseconds for other in self.rows if other.size == row.size and other.milliseconds]
        if len(rivals) > 1:
            fields["relative"] = f"{row.milliseconds / min(rivals):.2f}x"
        if row.estimate:
            return (
                fields
                | {"bottleneck": row.estimate.bottleneck}
                | ({"note": f"leaves out {row.estimate.left_out}"} if row.estimate.left_out else {})
            )
        if row.bandwidth:
            share = f" ({row.bandwidth / row.peak_bandwidth:.0%} of peak)" if row.peak_bandwidth else ""
            fields["bandwidth"] = f"{figure(row.bandwidth)} GB/s{share}"
        if row.tflops:
            share = f" ({row.tflops / row.peak_tflops:.0%} of {row.precision} peak)" if row.peak_tflops else ""
            fields["arithmetic"] = f"{figure(row.tflops)} TFLOP/s{share}"
        return fields | ({"note": INCLUDES_HOST} if row.includes_host else {})

    def __repr__(self) -> str:
        return aligned("bench", self.summary, [(row.label, "   ".join(self.fields(row).values())) for row in self.rows])
