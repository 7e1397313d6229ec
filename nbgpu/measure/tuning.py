"""What `autotune` returns."""

import collections
import functools
from dataclasses import dataclass
from typing import Any

from nbgpu.errors import LaunchError, entry_point
from nbgpu.measure import variants
from nbgpu.measure.candidates import Candidate, Settings
from nbgpu.measure.estimating.result import UNCALIBRATED, Estimate
from nbgpu.runtime.kernel import Kernel
from nbgpu.runtime.variables import Value, Values
from nbgpu.wording import aligned, duration, estimated

DISPUTE = "The candidates give different results, and nothing says which are right."
CURE = "Pass `reference=`: the expected output, or a function that computes it."
MOST_QUOTED, MOST_TIES_NAMED = 8, 3
ESTIMATE_TIE, MEASURED_TIE = 0.05, 0.01  # Times that differ by less cannot be told apart.


@dataclass(frozen=True)
class Trial:
    """How one candidate fared. One that is "ok" has a time if it ran on a GPU, and else an estimate or a `count`."""

    candidate: Candidate
    # Or "ok", "does not compile", "cannot launch", "faults", "times out", "disagrees", "disputed", "failed" or "lost".
    status: str = "not tried"
    reason: str = ""
    device: str | None = None
    median_ms: float | None = None
    spread_ms: float | None = None
    count: float | None = None
    registers: int | None = None
    estimate: Estimate | None = None
    was_checked: bool = True  # False if the launch is too large for the simulator, and only a sample of it ran.

    @property
    def estimate_ms(self) -> float | None:
        return self.estimate.milliseconds if self.estimate else None

    @property
    def settings(self) -> Settings:
        return self.candidate.settings

    @property
    def score(self) -> float:
        return self.median_ms or self.estimate_ms or self.count or 0

    @property
    def is_lower_bound(self) -> bool:
        return self.median_ms is None and self.estimate is not None and self.estimate.is_lower_bound

    def ties_with(self, best: "Trial") -> bool:
        """A lower bound that is below the best's estimate settles nothing, nor do two lower bounds."""
        if self.device != best.device:
            return False
        if self.is_lower_bound and best.is_lower_bound:
            return True
        if self.median_ms is None:
            return self.score <= best.score * (1 + ESTIMATE_TIE * bool(self.estimate))
        return self.score - best.score <= max(MEASURED_TIE * best.score, (self.spread_ms or 0) + (best.spread_ms or 0))


@dataclass(frozen=True, repr=False, eq=False)
class Tuning:
    """`trials` are in the order of the search, and `best` is a kernel that needs no launch shape."""

    kernel: Kernel
    trials: tuple[Trial, ...]
    rank_by: str
    reference: str  # Says what the candidates were compared with.
    was_interrupted: bool
    variables: Values  # What the module's variables held for the search.
    is_remembered: bool = False  # An earlier search's trials came from the disk.

    @property
    def ranking(self) -> list[Trial]:
        """The candidates that passed, best first. Times come before estimates, and those before lower bounds."""
        passed = [trial for trial in self.trials if trial.status == "ok"]
        return sorted(passed, key=lambda trial: (trial.median_ms is None, trial.is_lower_bound, trial.score))

    @property
    def ties(self) -> list[Trial]:
        """The candidates that cannot be told from the best, which is the first of them."""
        return [trial for trial in self.ranking if self._leader and trial.ties_with(self._leader)]

    @property
    def settings(self) -> Settings:
        """The best candidate's."""
        return self._winner().settings

    @functools.cached_property
    @entry_point
    def best(self) -> Kernel:
        candidate = self._winner().candidate
        plain = variants.variant(self.kernel, self.variables, candidate.defines, candidate.given)
        return variants.TunedKernel(plain.module, plain.name, plain.template_arguments, candidate.shape)

    @property
    def summary(self) -> str:
        ranking = self.ranking
        devices = sorted({trial.device or "the simulator" for trial in ranking})
        if not ranking:
            verdict = DISPUTE if self._is_disputed else "No candidate passed."
        elif ranking[0].device is None:
            measure = f"profile's {self.rank_by}, not by time"
            if estimate := ranking[0].estimate:
                measure = f"estimated time, {'not measured' if estimate.is_calibrated else UNCALIBRATED}"
            verdict = f"{self._best_in_words} No GPU, so ranked by {measure}."
        else:
            mixed = ", which do not compare" if len(devices) > 1 else ""
            verdict = f"{self._best_in_words} Timed on {' and '.join(devices)}{mixed}."
        verdict += " Remembered from an earlier search." * self.is_remembered
        return f"{'Interrupted. ' * self.was_interrupted}{verdict} {self.reference}".strip()

    def fields(self, trial: Trial) -> dict[str, str]:
        """Returns what there is to say of a candidate that passed, by heading."""
        if trial.median_ms is None and trial.estimate:
            measure = {"time": estimated(trial.estimate.time)}
        elif trial.median_ms is None:
            measure = {self.rank_by: f"{trial.count:,.0f} {self.rank_by}"}
        else:
            measure = {"time": duration(trial.median_ms, trial.spread_ms or 0)}
        best = self._leader
        is_comparable = best and best.score and (best.device is None) == (trial.device is None)
        relative = f"{trial.score / best.score:.2f}x" if best and is_comparable else ""
        unchecked = {"results": "" if trial.was_checked else "unchecked"} if self._has_unchecked else {}
        return measure | {"relative": relative, "registers": f"{trial.registers} registers"} | unchecked

    @property
    def _best_in_words(self) -> str:
        labels = [trial.candidate.label for trial in self.ties]
        if len(labels) == 1:
            return f"Best: {labels[0]}."
        more = f"; and {len(labels) - MOST_TIES_NAMED} more" * (len(labels) > MOST_TIES_NAMED)
        named = "; ".join(labels[:MOST_TIES_NAMED])
        return f"Cannot tell the best {len(labels)} apart: {named}{more}. `best` is the first."

    @functools.cached_property
    def _has_unchecked(self) -> bool:
        return not all(trial.was_checked for trial in self.trials)

    @property
    def _is_disputed(self) -> bool:
        return any(trial.status == "disputed" for trial in self.trials)

    @functools.cached_property
    def _leader(self) -> Trial | None:
        return next(iter(self.ranking), None)

    @entry_point
    def _winner(self) -> Trial:
        if self._leader is None:
            if self._is_disputed:
                lines = [
                    f"{trial.candidate.label}: {trial.reason}" for trial in self.trials if trial.status == "disputed"
                ]
                raise LaunchError("\n  ".join([f"{self.kernel.name}: {DISPUTE}", *lines[:MOST_QUOTED], CURE]))
            counts = collections.Counter(trial.status for trial in self.trials)
            first = next((f"\n  {trial.candidate.label}: {trial.reason}" for trial in self.trials if trial.reason), "")
            tally = ", ".join(f"{status}: {count}" for status, count in counts.items())
            raise LaunchError(f"no candidate for {self.kernel.name} passed ({tally}){first}")
        return self._leader

    def __getstate__(self) -> dict[str, Any]:
        """`best` is made again, with its variables, on the device where it is next used."""
        return {name: value for name, value in vars(self).items() if name not in ("best", "_leader")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1.0 stored bare arrays, under longer keys.
        variables = {
            key[:2]: x if isinstance(x, Value) else Value(x.tobytes()) for key, x in state["variables"].items()
        }
        vars(self).update(state, variables=variables)

    def __repr__(self) -> str:
        rows = [
            (
                trial.candidate.label,
                "   ".join(self.fields(trial).values())
                if trial.status == "ok"
                else ": ".join([trial.status, *trial.reason.splitlines()[:1]]),
            )
            for trial in self.trials
        ]
        return aligned(f"autotune of {self.kernel.name}", self.summary, rows)
