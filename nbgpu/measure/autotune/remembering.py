"""Remembers finished searches on disk, beside the compiler's output."""

import dataclasses
import enum
import json
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nbgpu.compiler import cache
from nbgpu.compiler.toolkit import toolkit
from nbgpu.info import Info
from nbgpu.measure.arguments import array_of
from nbgpu.measure.autotune.trials import Job
from nbgpu.measure.candidates import Candidate
from nbgpu.measure.estimating.constants import constants_for
from nbgpu.measure.estimating.result import Estimate
from nbgpu.measure.tuning import Trial
from nbgpu.runtime.tensor_map import TensorMap
from nbgpu.runtime.texture import Texture

FORMAT = 4  # Raise it when the model changes.


def key_of(job: Job, candidates: Sequence[Candidate], args: Sequence[Any], info: Info, budget: int | None) -> str:
    """All that a search depends on, but for what its arrays hold."""
    checks = (job.expected and sorted(job.expected), job.tolerance, job.options.get("check"), job.timeout)
    return cache.key_of(
        _launches(job, candidates, args, info), checks, job.simulated, job.cold, job.runs, job.rank_by, budget
    )


def estimate_key(job: Job, candidate: Candidate, args: Sequence[Any], info: Info) -> str:
    """Estimates are kept too, for a search with a larger budget or more candidates."""
    return cache.key_of("estimate", _launches(job, [candidate], args, info))


def store_estimate(key: str, milliseconds: float) -> None:
    cache.store_parts(key, [repr(milliseconds).encode()])


def recall_estimate(key: str) -> float | None:
    return float(parts[0]) if (parts := cache.load_parts(key)) else None


def _launches(job: Job, candidates: Sequence[Candidate], args: Sequence[Any], info: Info) -> object:
    origin = job.kernel.code.origin
    return (
        ("autotune", FORMAT, toolkit()),
        origin if isinstance(origin, str) else (origin.texts, origin.options),
        (job.kernel.spelling, sorted(map(repr, job.variables.items()))),
        [(candidate.code_key, candidate.shape) for candidate in candidates],
        list(map(_description, args)),
        (info.name, info.sm_count, constants_for(info)),
    )


def _description(value: Any) -> object:
    """Describes an argument, but for what its arrays hold."""
    if isinstance(value, Mapping):
        return [(name, _description(item)) for name, item in value.items()]
    if isinstance(value, tuple | list):
        return list(map(_description, value))
    if isinstance(value, numbers.Number | np.generic | str | bytes | enum.Enum | TensorMap | Texture):
        return repr(value)
    array = array_of(value)
    return type(value).__name__ if array is None else (array.shape, str(array.dtype))


def store(key: str, trials: Sequence[Trial], compared: str) -> None:
    rows = [dataclasses.asdict(dataclasses.replace(trial, candidate=None)) for trial in trials]  # type: ignore[arg-type]
    cache.store_parts(key, [json.dumps(rows).encode(), compared.encode()])


def recall(key: str, candidates: Sequence[Candidate]) -> tuple[tuple[Trial, ...], str] | None:
    """Returns the trials, and what they were compared with."""
    if not (parts := cache.load_parts(key)):
        return None
    rows = zip(json.loads(parts[0]), candidates)
    trials = (Trial(**row | {"candidate": item, "estimate": _estimate(row["estimate"])}) for row, item in rows)
    return tuple(trials), parts[1].decode()


def _estimate(fields: dict[str, Any] | None) -> Estimate | None:
    if fields is None:
        return None
    fields["line_ms"] = {int(line): time for line, time in fields["line_ms"].items()}  # JSON's keys are text.
    return Estimate(**fields)
