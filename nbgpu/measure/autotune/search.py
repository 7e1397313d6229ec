"""Searches for a kernel's best defines, template arguments and launch shape."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import numbers
import pickle
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

from nbgpu.errors import ArgumentError, entry_point, require_count
from nbgpu.host import ThreadPool, core_count
from nbgpu.measure import counts
from nbgpu.measure.autotune import remembering
from nbgpu.measure.autotune.choosing import Chooser
from nbgpu.measure.autotune.comparing import Expected, Tolerance, expected_from
from nbgpu.measure.autotune.estimating import Estimator
from nbgpu.measure.autotune.trials import Arguments, Job, Outcome, try_candidate, try_pickled
from nbgpu.measure.candidates import SHAPE_KEYWORDS, Candidate, Settings, declaration_of, list_candidates
from nbgpu.measure.stopwatch import check_runs
from nbgpu.measure.tuning import CURE, Trial, Tuning
from nbgpu.runtime.arguments.packing import LAUNCH_KEYWORDS, in_order
from nbgpu.runtime.context import context
from nbgpu.runtime.kernel import Kernel, launch_given_to
from nbgpu.runtime.launch.shape import dimensions
from nbgpu.wording import counted, describe

MOST_COMPILERS = 8
BAR_WIDTH = 80
UNCHECKED = "The results of {} went unchecked, being too much to simulate: check `best` on a smaller input."
DOUBTFUL = ("times out", "failed")  # Another search may fare otherwise.

Progress = Callable[[int, int], object]
Outcomes = Generator[tuple[int, Outcome], None, None]


@entry_point
def autotune(
    kernel: Kernel,
    /,
    *args: Any,
    defines: Mapping[str, Any] | None = None,
    template: Mapping[str, Any] | None = None,
    where: Callable[[Settings], bool] | None = None,
    reference: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    executor: concurrent.futures.Executor | None = None,
    progress: bool | Progress = True,
    rank_by: str = counts.BY_ESTIMATE,
    cold: bool = True,
    runs: int | None = None,
    timeout: float | None = 60,
    budget: int | None = None,
    remember: bool = True,
    **named: Any,
) -> Tuning:
    """Tries every combination of the values in `defines`, `template` and the launch keywords that are lists.

    A launch keyword, or an argument, may be a function of the candidate: `grid_dim=lambda c: n // c.block_dim`.
    `reference` is the expected output, a dict of them by parameter, or a function of the arguments; without one, all
    the candidates that run must agree. False compares nothing. The arguments are left unchanged.

    With a `budget`, it tries only so many, the most promising. A finished search is remembered on disk.
    """
    if (defines or template) and isinstance(kernel, Kernel) and type(kernel).specialize is not Kernel.specialize:
        raise ArgumentError(
            f"`defines` and `template` tune C++, and {kernel.name} is wrapped\n"
            "  Tune its constants with its own library, as with `@triton.autotune`."
        )
    kernel, args, named = launch_given_to("autotune", kernel, args, named)
    _check_options(executor, rank_by, rtol=rtol, atol=atol, timeout=timeout)
    check_runs(runs)
    if budget is not None:
        require_count("budget", budget, 1)
    for keyword in ("grid_dim", "block_dim"):
        if named.get(keyword) is None:
            dimensions(kernel.name, keyword, None)
    shape = {name: named.pop(name) for name in SHAPE_KEYWORDS if name in named}
    options = {name: named.pop(name) for name in LAUNCH_KEYWORDS if name in named}
    candidates = list_candidates(kernel, defines, template, shape, where)
    names = _parameter_names(kernel)
    if len(args) > len(names):
        raise ArgumentError(f"{kernel.name} takes {counted(len(names), 'argument')}, but got {len(args)}")
    arguments = Arguments(in_order(kernel.name, names, args, named))
    search = _Search(candidates, arguments, executor)

    backend = context().backend
    expected: Expected | None = {} if reference is False else None
    if reference is not None and reference is not False:
        expected = expected_from(reference, arguments.of(candidates[0]), names)
    variables = kernel.code.values()
    if executor:
        options.pop("stream", None)  # It means nothing in another process.
    tolerance, simulated = Tolerance(rtol, atol), None if backend.can_time else backend.spec
    job = Job(kernel, names, variables, options, expected, tolerance, cold, runs, timeout, rank_by, simulated)

    key = remembering.key_of(job, candidates, arguments.of(candidates[0]), backend.info, budget)
    remember = remember and executor is None  # An executor's devices may be any.
    if remember and (recalled := remembering.recall(key, candidates)):
        tuning = Tuning(kernel, recalled[0], rank_by, recalled[1], False, variables, is_remembered=True)
        if search.still_passes(job, tuning.ranking[0].candidate):
            return tuning
    outcomes, was_interrupted = search.run(job, budget, progress)
    trials, compared = _judge(outcomes, reference)
    tuning = Tuning(kernel, trials, rank_by, compared, was_interrupted, variables)
    if remember and tuning.ranking and not was_interrupted and not any(trial.status in DOUBTFUL for trial in trials):
        remembering.store(key, trials, compared)
    return tuning


def _judge(outcomes: list[Outcome], reference: Any) -> tuple[tuple[Trial, ...], str]:
    """Returns the trials as they stand beside each other, and says what they were compared with."""
    trials = _drop_skippers(outcomes)
    ran = [item.trial for item in outcomes if item.trial.status in ("ok", "disagrees") and item.trial.was_checked]
    unchecked = sum(not trial.was_checked for trial in trials)
    compared = "Results were not compared." if reference is False else "Compared with the reference."
    if reference is None:
        compared = "Compared only with each other, for want of a `reference`." if len(ran) > 1 else ""
        compared += "Nothing checked its results: pass a `reference`." if len(ran) == 1 else ""
        if any(trial.status == "disagrees" for trial in ran):
            first = next(trial for trial in ran if trial.status == "ok")
            trials, compared = _disputed([outcome.trial for outcome in outcomes], first), CURE
    if {outcome.rewritten for outcome in outcomes if outcome.trial.status == "ok"} == {frozenset()}:
        compared += " That shows little: the outputs held the answer from the start, and none rewrote it from zeros."
    if unchecked:
        compared = f"{compared * bool(ran)} {UNCHECKED.format(counted(unchecked, 'candidate'))}".strip()
    return trials, compared


class _Search:
    def __init__(self, candidates: list[Candidate], arguments: Arguments, executor: Any) -> None:
        self._candidates, self._arguments, self._executor = candidates, arguments, executor

    def run(self, job: Job, budget: int | None, progress: bool | Progress) -> tuple[list[Outcome], bool]:
        """Returns an outcome for each candidate, and whether an interrupt ended the search."""
        outcomes = [Outcome(Trial(candidate)) for candidate in self._candidates]
        count = min(budget or len(outcomes), len(outcomes))
        chooser = Chooser(self._candidates, count)
        total = count + chooser.estimate_count
        try:
            with _reporting(progress, total) as report:
                report(0, total)
                with Estimator(job, self._arguments, context().info, chooser.estimate_count) as estimator:
                    for done in chooser.estimate(estimator.estimates):
                        report(done, total)
                results = self._through_executor(job, list(chooser)) if self._executor else self._here(job, chooser)
                with contextlib.closing(results):
                    for done, (index, outcome) in enumerate(results, chooser.estimate_count + 1):
                        outcomes[index] = outcome._replace(outputs=None)
                        chooser.learn(index, outcome.trial.median_ms)
                        report(done, total)
        except KeyboardInterrupt:
            return outcomes, True
        return outcomes, False

    def still_passes(self, job: Job, candidate: Candidate) -> bool:
        """The data or the reference may have changed since it won."""
        kernel, args = job.kernel_for(candidate), self._arguments.of(candidate)
        return try_candidate(context(), job._replace(runs=1), kernel, args, candidate).trial.status == "ok"

    def _here(self, job: Job, chooser: Chooser) -> Outcomes:
        device = context()
        kernels = {item.code_key: job.kernel_for(item) for item in self._candidates}
        uses = collections.Counter(item.code_key for item in self._candidates)
        with _compilers() as compilers:
            # A trial meets any error again, and reports it.
            for kernel in list(kernels.values())[1:] if chooser.takes_all else ():
                compilers.submit(kernel.entries, device.backend)
            for index in chooser:
                candidate = self._candidates[index]
                kernel = kernels[key := candidate.code_key]
                outcome = try_candidate(device, job, kernel, self._arguments.of(candidate), candidate)
                job = job if outcome.outputs is None else job._replace(expected=outcome.outputs)
                uses[key] -= 1
                if not uses[key]:
                    del kernels[key]  # Or the device would hold every candidate's code.
                yield index, outcome

    def _through_executor(self, job: Job, indices: list[int]) -> Outcomes:
        futures: dict[concurrent.futures.Future[Outcome], int] = {}
        pickled = pickle.dumps(job)
        try:
            for index in indices:
                futures[future := self._submit(pickled, index)] = index
                if job.expected is None:  # The others must wait for their reference.
                    outcome = self._result(future, futures[future])
                    del futures[future]
                    if outcome.outputs is not None:
                        pickled = pickle.dumps(job := job._replace(expected=outcome.outputs))
                    yield index, outcome
            for future in concurrent.futures.as_completed(futures):
                yield futures[future], self._result(future, futures[future])
        finally:
            for future in futures:
                future.cancel()

    def _submit(self, job: bytes, index: int) -> "concurrent.futures.Future[Outcome]":
        """Everything goes as bytes, made once, which no executor can take apart."""
        candidate = self._candidates[index]
        try:
            return self._executor.submit(try_pickled, job, self._arguments.pickled(candidate), pickle.dumps(candidate))
        except concurrent.futures.BrokenExecutor as error:
            future: concurrent.futures.Future[Outcome] = concurrent.futures.Future()
            future.set_exception(error)
            return future

    def _result(self, future: "concurrent.futures.Future[Outcome]", index: int) -> Outcome:
        try:
            return future.result()
        except ArgumentError:
            raise
        except Exception as error:  # Each executor has its own for a worker that died.
            return Outcome(Trial(self._candidates[index], "lost", f"{type(error).__name__}: {error}"))


@contextlib.contextmanager
def _compilers() -> Iterator[concurrent.futures.Executor]:
    """Threads that wait for the compiler's processes. Work that has not begun by the end is dropped."""
    threads = ThreadPool(min(core_count(), MOST_COMPILERS), "compiler")
    try:
        yield threads
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _disputed(trials: list[Trial], first: Trial) -> tuple[Trial, ...]:
    """Neither the first candidate nor a majority need be right, so none passes."""
    label = first.candidate.label

    def disputed(trial: Trial) -> Trial:
        reason = trial.reason.replace(", expected ", f", but {label} gives ", 1) or f"agrees with {label}"
        return dataclasses.replace(trial, status="disputed", reason="ran first" if trial is first else reason)

    return tuple(disputed(trial) if trial.status in ("ok", "disagrees") else trial for trial in trials)


def _drop_skippers(outcomes: list[Outcome]) -> tuple[Trial, ...]:
    """Drops the candidates that were right only because an output already held the answer."""
    rewritten = frozenset[str]().union(*(outcome.rewritten or () for outcome in outcomes))
    reason = "it leaves part of {} unwritten, which held the expected values from the start"
    return tuple(
        dataclasses.replace(trial, status="disagrees", reason=reason.format(min(rewritten - own)))
        if own is not None and own < rewritten
        else trial
        for trial, _, own in outcomes
    )


def _parameter_names(kernel: Kernel) -> list[str]:
    """The declaration has them for nothing. The compiler needs a second run, and a template's arguments."""
    declaration = declaration_of(kernel)
    if declaration and (kernel.is_template or _counts_agree(kernel, declaration.parameter_names)):
        return list(declaration.parameter_names)
    return [parameter.name for parameter in kernel.entry().parameters]


def _counts_agree(kernel: Kernel, names: Sequence[str]) -> bool:
    return len(kernel.entry().types) == len(set(names)) == len(names)


def _check_options(executor: Any, rank_by: Any, **amounts: Any) -> None:
    if executor is not None and not isinstance(executor, concurrent.futures.Executor):
        cure = "\n  Pass `client.get_executor()`." if hasattr(executor, "get_executor") else ""
        raise ArgumentError(f"executor must be a concurrent.futures.Executor, but got {describe(executor)}{cure}")
    if rank_by not in counts.RANKS:
        raise ArgumentError(f"rank_by must be one of {', '.join(counts.RANKS)}, but got {rank_by!r}")
    for keyword, value in amounts.items():
        if value is not None and not (isinstance(value, numbers.Real) and float(value) >= 0):
            raise ArgumentError(f"{keyword} must be a number from 0 up, but got {describe(value)}")


@contextlib.contextmanager
def _reporting(progress: bool | Progress, total: int) -> Iterator[Progress]:
    if callable(progress) or not progress:
        yield progress or (lambda done, total: None)
        return
    from tqdm import tqdm  # It is slow to import.

    # Plain text on stdout: a notebook shows stderr in red, and a widget would stay in the saved file.
    with tqdm(total=total, desc="autotune", unit="candidate", file=sys.stdout, leave=False, ncols=BAR_WIDTH) as bar:
        yield lambda done, _: bar.update(done - bar.n)
