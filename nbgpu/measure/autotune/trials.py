"""Tries one candidate, in whichever process and on whichever device it finds itself."""

import dataclasses
import math
import pickle
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nbgpu.compiler.mangling import demangle
from nbgpu.errors import ArgumentError, CompileError, Error, KernelFault, LaunchError
from nbgpu.measure import counts, variants
from nbgpu.measure.arguments import Snapshot
from nbgpu.measure.autotune.comparing import Expected, Tolerance, difference, match_outputs
from nbgpu.measure.autotune.deadline import TimeIsUp, deadline
from nbgpu.measure.candidates import Candidate
from nbgpu.measure.profiling.report import Detail, Profile
from nbgpu.measure.replay import KernelReplay
from nbgpu.measure.stopwatch import ONE_AT_A_TIME, time_runs
from nbgpu.measure.timings import spread_of
from nbgpu.measure.tuning import Trial
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.context import DeviceContext, context
from nbgpu.runtime.kernel import Kernel
from nbgpu.runtime.variables import Values, variable_layout

# About what the simulator checks in a second: instructions of threads, of which one is worth so many tensor FLOPs.
INSTRUCTIONS_PER_SECOND, FLOPS_PER_INSTRUCTION = 1 << 27, 16
SPOT_CHECK_STEP = 1009
STATUSES = {CompileError: "does not compile", KernelFault: "faults", LaunchError | ArgumentError: "cannot launch"}


class Job(NamedTuple):
    """What all the candidates share."""

    kernel: Kernel
    names: Sequence[str]  # Of its parameters.
    variables: Values
    options: Mapping[str, Any] = {}
    expected: Expected | None = None  # None asks for the candidate's outputs, to serve as the reference.
    tolerance: Tolerance = Tolerance(None, None)
    cold: bool = True
    runs: int | None = None
    timeout: float | None = None
    rank_by: str = counts.BY_ESTIMATE
    simulated: str | None = None  # The device of the session that asks, if that has no GPU.

    def kernel_for(self, candidate: Candidate) -> Kernel:
        return variants.variant(self.kernel, self.variables, candidate.defines, candidate.given)


class Arguments:
    """The arguments of a search, of which any may be a function of the candidate."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values, self._pickled = values, b""

    def of(self, candidate: Candidate) -> list[Any]:
        return [value(candidate.settings) if callable(value) else value for value in self._values]

    def pickled(self, candidate: Candidate) -> bytes:
        """Returns a `Snapshot` for another process. If all candidates have the same arguments, it is made once."""
        if not self._pickled or any(map(callable, self._values)):
            self._pickled = pickle.dumps(Snapshot(self.of(candidate)))
        return self._pickled


class Outcome(NamedTuple):
    trial: Trial
    outputs: Expected | None = None
    rewritten: frozenset[str] | None = None  # See `_rewritten`.


def try_pickled(job: bytes, args: bytes, candidate: bytes) -> Outcome:
    """For an executor. A worker with a GPU uses it; one without simulates what the asking session does."""
    own_job: Job = pickle.loads(job)
    own_candidate: Candidate = pickle.loads(candidate)
    snapshot: Snapshot = pickle.loads(args)
    device = context()
    if own_job.simulated and not device.backend.can_time:
        device = DeviceContext(own_job.simulated)
    kernel = own_job.kernel_for(own_candidate)
    with ONE_AT_A_TIME:
        own_args = snapshot.copies(device.backend)
    return try_candidate(device, own_job, kernel, own_args, own_candidate)


def try_candidate(
    device: DeviceContext, job: Job, kernel: Kernel, args: Sequence[Any], candidate: Candidate
) -> Outcome:
    backend, trial = device.backend, Trial(candidate)
    # Whatever the session's setting, a candidate is not trusted with the context.
    options = {"check": "always", **job.options, **candidate.shape}
    try:
        entry = kernel.entry_for(backend, args, {})
        trial = dataclasses.replace(trial, registers=entry.resources.registers)
        report = None if backend.can_time else _profile(job, kernel, args, candidate)
        if report and _is_too_large(job, report):
            return Outcome(dataclasses.replace(_ranked(trial, job, report), status="ok", was_checked=False))
        with ONE_AT_A_TIME, KernelReplay(device, kernel, args, options) as work:
            outputs = _named_outputs(work, job.names) if job.expected is None or job.expected else {}
            before = {name: buffer.to_numpy() for name, buffer in outputs.items()}
            with deadline(job.timeout):
                work.check()
            after = {name: buffer.to_numpy() for name, buffer in outputs.items()}
            expected = after if job.expected is None else _matched(job.expected, before, after)
            if problem := _first_difference(after, expected, job.tolerance):
                return Outcome(dataclasses.replace(trial, status="disagrees", reason=problem))
            is_stale = expected and _agree(before, expected, job.tolerance)
            rewritten = _rewritten(device, work, outputs, expected, job) if is_stale else None
            if backend.can_time:
                samples = time_runs(work, job.cold, job.runs).milliseconds
                times = {"median_ms": statistics.median(samples), "spread_ms": spread_of(samples)}
                trial = dataclasses.replace(trial, device=device.info.name, **times)  # type: ignore[arg-type]
        if report:
            trial = _ranked(trial, job, report)
    except TimeIsUp:
        reason = f"its checked launch took more than timeout={job.timeout} seconds"
        return Outcome(dataclasses.replace(trial, status="times out", reason=reason))
    except _BadReference as mistake:
        raise mistake.error from None
    except Error as error:
        status = next((status for kind, status in STATUSES.items() if isinstance(error, kind)), "failed")
        return Outcome(dataclasses.replace(trial, status=status, reason=f"{type(error).__name__}: {error}"))
    return Outcome(dataclasses.replace(trial, status="ok"), after if job.expected is None else None, rewritten)


def _profile(job: Job, kernel: Kernel, args: Sequence[Any], candidate: Candidate) -> Profile:
    detail = Detail.ESTIMATE if job.rank_by == counts.BY_ESTIMATE else Detail.COUNTS
    with deadline(job.timeout):
        return counts.profile_of(kernel, args, candidate.shape, detail)


def _is_too_large(job: Job, report: Profile) -> bool:
    """Says whether the whole launch would time out on the simulator, so that the profile's sample must do."""
    work = report.totals.thread_instructions + report.totals.tensor_flops / FLOPS_PER_INSTRUCTION
    return report.is_incomplete or (report.is_sampled and work > INSTRUCTIONS_PER_SECOND * (job.timeout or math.inf))


def _ranked(trial: Trial, job: Job, report: Profile) -> Trial:
    count = getattr(report.totals, "cost" if report.estimate else job.rank_by)
    return dataclasses.replace(trial, count=count, estimate=report.estimate)


def _named_outputs(work: KernelReplay, names: Sequence[str]) -> dict[str, DeviceBuffer]:
    outputs: dict[str, DeviceBuffer] = {}
    for slot, buffer in work.outputs:
        name = names[slot.parameter] + slot.path
        outputs[f"{name} ({len(outputs) + 1})" if name in outputs else name] = buffer  # A table of maps has many.
    # A kernel with no output array leaves its results in variables.
    return outputs or {
        demangle(symbol): DeviceBuffer(work.backend, memory, *variable_layout(work.build, symbol))
        for symbol, memory in work.variables.items()
    }


class _BadReference(Exception):
    """It is no fault of the candidate's, and ends the search."""

    def __init__(self, error: ArgumentError) -> None:
        self.error = error


def _matched(expected: Expected, before: Expected, after: Expected) -> Expected:
    try:
        return match_outputs(expected, before, after)
    except ArgumentError as error:
        raise _BadReference(error) from None


def _first_difference(actual: Expected, expected: Expected, tolerance: Tolerance) -> str:
    return next(filter(None, (difference(name, actual[name], expected[name], tolerance) for name in expected)), "")


def _agree(actual: Expected, expected: Expected, tolerance: Tolerance) -> bool:
    """They seldom do, and a few elements show that much sooner than all."""
    few, few_expected = ({name: x.ravel()[::SPOT_CHECK_STEP] for name, x in own.items()} for own in (actual, expected))
    return not (_first_difference(few, few_expected, tolerance) or _first_difference(actual, expected, tolerance))


def _rewritten(
    device: DeviceContext,
    work: KernelReplay,
    outputs: Mapping[str, DeviceBuffer],
    expected: Expected,
    job: Job,
) -> frozenset[str]:
    """Returns the outputs that come out right from zeros too.

    Where they held the answer from the start, as after an earlier launch, a candidate that skips work would win.
    """
    names = set()
    for name in expected:
        work.reset()
        device.synchronize()
        work.backend.fill(outputs[name].memory, 0, work.stream)
        try:
            with deadline(job.timeout):
                work.check()
        except (KernelFault, TimeIsUp):  # That array was an input.
            continue
        if not difference(name, outputs[name].to_numpy(), expected[name], job.tolerance):
            names.add(name)
    return frozenset(names)
