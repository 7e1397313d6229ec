"""What an estimate holds. It is all plain data."""

from dataclasses import dataclass

from nbgpu.wording import duration

MOST_SHOWN, LEAST_SHOWN = 4, 0.05
UNCALIBRATED = "uncalibrated: scaled from an H100's constants"


@dataclass(frozen=True)
class Estimate:
    """A launch's predicted time with a cold L2, as `bench` would measure it."""

    milliseconds: float
    bottleneck: str
    launch_ms: float  # The part that any launch takes.
    busy_ms: dict[str, float]  # How long each resource works, the busiest first. They work side by side.
    waiting_ms: dict[str, float]  # The rest of the time, split by what the warps were waiting for.
    line_ms: dict[int, float]  # The same, split by line.
    is_calibrated: bool  # The constants were measured on this model of GPU.
    left_out: str = ""  # What else takes time, and perhaps much more.

    @property
    def is_lower_bound(self) -> bool:
        return bool(self.left_out)

    @property
    def time(self) -> str:
        return "at least " * self.is_lower_bound + duration(self.milliseconds)

    @property
    def running_ms(self) -> float:
        return self.milliseconds - self.launch_ms

    def shares(self, parts: dict[str, float]) -> str:
        """Spells the largest of `busy_ms` or of `waiting_ms`."""
        shares = ((name, min(part / self.running_ms, 1)) for name, part in list(parts.items())[:MOST_SHOWN])
        return ", ".join(f"{name} {share:.0%}" for name, share in shares if share >= LEAST_SHOWN)
