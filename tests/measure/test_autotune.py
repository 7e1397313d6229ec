import functools
import math
import os
import pickle
import sys

import ml_dtypes
import numpy as np
import pytest

import nbgpu
from nbgpu import autotune, bench
from nbgpu.measure.autotune import estimating, remembering
from nbgpu.measure.autotune.choosing import Chooser
from nbgpu.measure.autotune.comparing import Tolerance, difference
from nbgpu.measure.autotune.trials import Arguments, Job
from nbgpu.measure.candidates import Candidate, Settings, list_candidates
from nbgpu.measure.tuning import Tuning
from nbgpu.views.registry import all_displays

SOURCE = """
__constant__ float factor;
__global__ void scale(const float* x, float* y, int n) {
  static_assert(STYLE != 3, "no <such> style");
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (STYLE == 6) for (unsigned long long turn = 0; turn != n; turn += 4) *(volatile float*)&y[i % n];
  if (STYLE == 1 && i < n) i = i * 33 % n;  // The same elements, scattered.
  if (i < n || STYLE == 4) y[i] = factor * x[i] + (STYLE == 2 && i == 5);
}
template <typename T, int Each = 1>
__global__ void fill(T* out, int n) {
  for (int k = 0; k < Each; ++k) {
    int i = (blockIdx.x * Each + k) * blockDim.x + threadIdx.x;
    if (i < n) out[i] = i;
  }
}
#define FIXED 1
"""
N = 250
X = np.arange(N, dtype=np.float32)
QUICK = {"runs": 2, "progress": False}
COVER = {"block_dim": 64, "grid_dim": lambda c: -(-N // c.block_dim), **QUICK}


@pytest.fixture(scope="module")
def compiled():
    return nbgpu.compile(SOURCE, defines={"STYLE": 0})


@pytest.fixture
def module(device, compiled):
    compiled.variable("factor")[...] = 3
    return compiled


def statuses(result):
    return [trial.status for trial in result.trials]


def test_bad_candidates_are_dropped_with_their_reasons_and_the_best_is_ready(device, module):
    y = device.to_device(np.zeros_like(X))
    result = autotune(module.scale, X, y, N, defines={"STYLE": [4, 3, 2, 1, 0]}, reference=3 * X, **COVER)
    result = pickle.loads(pickle.dumps(result))
    assert statuses(result) == ["faults", "does not compile", "disagrees", "ok", "ok"]
    faults, broken, wrong, *_ = (trial.reason for trial in result.trials)
    assert "OutOfBounds" in faults and "no <such> style" in broken
    assert wrong == "y[5] is 16.0, expected 15.0 (1 of 250 differ)"
    assert not y.to_numpy().any()
    assert ("No GPU" in repr(result)) == (result.ranking[0].median_ms is None) == (device.api == "sim")
    assert "no &lt;such&gt; style" in all_displays()[Tuning](result)
    result.best(X, y, N)
    assert (y.to_numpy() == 3 * X).all()


def test_without_a_gpu_counts_rank_them(simulator, compiled):
    options = {"defines": {"STYLE": (1, 0)}, "rank_by": "global_sectors", **COVER}
    result = autotune(compiled.scale, X, np.ones_like(X), N, **options)
    assert result.settings == {"STYLE": 0, "block_dim": 64, "grid_dim": 4}
    assert result.ranking[0].count == 2 * -(-X.nbytes // 32) < result.ranking[1].count


@pytest.mark.parametrize("collection", [tuple, set, iter, np.array, lambda values: dict.fromkeys(values).keys()])
def test_any_collection_holds_values_to_try(simulator, compiled, collection):
    result = autotune(compiled.scale, X, np.zeros_like(X), N, defines={"STYLE": collection([0, 1])}, **COVER)
    assert [trial.settings["STYLE"] for trial in result.trials] == [0, 1]


def test_template_arguments_and_shapes(device, module):
    out = np.zeros(N, np.int32)
    result = autotune(
        module.fill,
        out,
        n=N,
        template={"Each": [1, 4], "T": np.int32},
        block_dim=[32, (64, 1), 2048],
        grid_dim=lambda c: -(-N // (c.Each * np.prod(c["block_dim"]))),
        where=lambda c: (c.Each, c.block_dim) != (1, 32),
        reference={"out": np.arange(N)},
        **QUICK,
    )
    assert [(trial.candidate.label, trial.status) for trial in result.trials] == [
        ("Each=1, block_dim=(64, 1)", "ok"),
        ("Each=1, block_dim=2048", "cannot launch"),
        ("Each=4, block_dim=32", "ok"),
        ("Each=4, block_dim=(64, 1)", "ok"),
        ("Each=4, block_dim=2048", "cannot launch"),
    ]
    best = pickle.loads(pickle.dumps(result.best))
    assert "__global__ void fill" in best.__doc__
    for launch in (best, best.simulate, functools.partial(device.enqueue_function, best)):
        launch(out := np.zeros(N, np.int32), N)
        assert (out == np.arange(N)).all()
    best(longer := np.zeros(999, np.int32), 999, grid_dim=32)
    assert longer[-1] == 998
    assert bench(best, out, N, runs=1)[0].name.startswith("fill<int, ")
    bench([best, best], out, N, block_dim=2048, runs=1)  # Among others it keeps its shape.
    with pytest.raises(nbgpu.LaunchError):
        bench(best, out, N, block_dim=2048)


def in_place(x, y, n):
    y[:] = 3 * x


@pytest.mark.parametrize("reference", [in_place, lambda x, y, n: 3 * x, {"y": 3.0 * X.astype(float)}])
def test_each_kind_of_reference(module, reference):
    options = {"defines": {"STYLE": [4, 0, 2]}, "reference": reference, **COVER}
    assert statuses(autotune(module.scale, X, np.zeros_like(X), N, **options)) == ["faults", "ok", "disagrees"]


@pytest.mark.parametrize("options", [{"reference": False}, {"atol": 1.5}])
def test_the_comparison_can_be_loosened(module, options):
    result = autotune(module.scale, X, np.zeros_like(X), N, defines={"STYLE": [0, 2]}, **COVER, **options)
    assert statuses(result) == ["ok", "ok"]


@pytest.mark.parametrize("reference", [None, 3 * X])
def test_skipping_work_does_not_pay_where_the_output_holds_the_answer(module, reference):
    result = autotune(module.scale, X, 3 * X, N, block_dim=64, grid_dim=[1, 4], reference=reference, **QUICK)
    assert statuses(result) == ["disagrees", "ok"]


def test_an_argument_may_depend_on_the_candidate(module):
    options = {"block_dim": [250, 128], "grid_dim": 1, "reference": 3 * X, **QUICK}
    result = autotune(module.scale, X, np.zeros_like(X), lambda c: c.block_dim, **options)
    assert statuses(result) == ["ok", "disagrees"]


def test_a_candidate_that_never_ends_is_stopped(module):
    result = autotune(module.scale, X, np.zeros_like(X), N, defines={"STYLE": [6]}, timeout=0.5, **COVER)
    assert statuses(result) == ["times out"] and not result.was_interrupted
    module.scale(X, y := np.zeros_like(X), N, grid_dim=1, block_dim=N)
    assert (y == 3 * X).all()


def test_an_interrupt_keeps_what_was_found(module):
    def progress(done, total):
        if done == 2:
            raise KeyboardInterrupt

    options = COVER | {"block_dim": [32, 64, 128], "progress": progress}
    result = autotune(module.scale, X, np.zeros_like(X), N, **options)
    assert statuses(result) == ["ok", "ok", "not tried"] and "Interrupted" in repr(result)
    assert result.best.launch_options["block_dim"] in (32, 64)


def test_progress_is_shown_and_a_search_with_no_winner_says_why(module, capsys):
    result = autotune(module.scale, X, np.zeros_like(X), N, block_dim=[2000, 3000], grid_dim=1)
    out, err = capsys.readouterr()
    assert "0/2" in out and not err
    assert "\n" not in out and not out.rstrip("\r").rpartition("\r")[2].strip()  # It wipes its line.
    with pytest.raises(nbgpu.LaunchError, match=r"(?s)cannot launch: 2.*at most 1024"):
        _ = result.best


@pytest.mark.parametrize("sizes", [[64, 50, 25], [50, 25, 64], [64, 96, 50]])
def test_with_no_reference_a_disagreement_has_no_winner(module, sizes):
    options = {"block_dim": [*sizes, 2048], "grid_dim": lambda c: max(N // c.block_dim, 1), **QUICK}
    result = autotune(module.scale, X, np.zeros_like(X), N, **options)
    assert statuses(result) == ["disputed"] * 3 + ["cannot launch"] and "reference=" in repr(result)
    with pytest.raises(nbgpu.LaunchError, match=r"(?s)different results.*y\[192\] is .*, but block_dim=.*reference="):
        _ = result.best
    assert autotune(module.scale, X, np.zeros_like(X), N, reference=3 * X, **options).settings.block_dim in (50, 25)


def test_results_in_a_variable_are_compared_too(device, kernel_from):
    count = kernel_from("__device__ int total; __global__ void k() { atomicAdd(&total, 1); }")
    assert statuses(autotune(count, block_dim=[32, 16], grid_dim=lambda c: 64 // c.block_dim, **QUICK)) == ["ok"] * 2
    assert (
        statuses(autotune(count, block_dim=[32, 16], grid_dim=lambda c: 48 // c.block_dim, **QUICK)) == ["disputed"] * 2
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"defines": {"STILE": [1]}}, "never uses STILE"),
        ({"defines": {"FIXED": [1, 2]}}, "#ifndef FIXED"),
        ({"defines": {"STYLE": []}}, "no values"),
        ({"defines": [1, 2]}, "must be a dict"),
        ({"defines": {"STYLE": [object()]}}, "no C\\+\\+ spelling"),
        ({"template": {"T": [int]}}, "not a template"),
        ({"where": lambda c: False}, "refused all"),
        ({"grid_dim": None}, "needs grid_dim"),
        ({"reference": {"z": X}}, "outputs are: y"),
        ({"reference": X[1:]}, "`y` has 250"),
        ({"reference": lambda x, y, n: None}, "changed none"),
        ({"reference": "y"}, "reference must be"),
        ({"executor": 4}, "executor must be"),
        ({"rank_by": "speed"}, "rank_by must be"),
        ({"budget": 0}, "budget must be"),
        ({"rtol": -1}, "rtol must be"),
        ({"define": {}}, "no parameter `define`"),
    ],
)
def test_bad_options(simulator, compiled, options, message):
    with pytest.raises(nbgpu.ArgumentError, match=message):
        autotune(compiled.scale, X, np.zeros_like(X), N, **COVER | options)


def test_a_template_takes_its_parameters_from_the_first(simulator, compiled):
    with pytest.raises(nbgpu.ArgumentError, match="left to give are: T, Each"):
        autotune(compiled.fill, X, N, template={"Each": [1]}, **COVER)


@pytest.mark.parametrize(
    ("actual", "expected", "agrees"),
    [
        (np.float32([100, 1e-4, np.nan, np.inf, 100]), [100.001, 0, np.nan, np.inf, 100], True),
        (np.float32([1e-9, 2e-9]), [1e-9, 3e-9], False),
        (np.float32([1, 2, 1e30]), [1, 3, 1e30], False),
        (np.float32([np.nan]), [1.0], False),
        (np.array([1.0, 3.0], ml_dtypes.bfloat16), [1.004, 3.01], True),
        (np.complex64([1 + 1j]), [1 + 1.1j], False),
        (np.int64([2**60]), [2**60 + 1], False),
        (np.array([(1, 2.0)], "i4,f4"), np.array([(1, 2.00001)], "i4,f4"), True),
        (np.array([(1, 2.0)], "i4,f4"), np.array([(2, 2.0)], "i4,f4"), False),
        (np.array(1, np.float32), 2.0, False),
    ],
)
def test_rounding_agrees_and_little_else(actual, expected, agrees):
    assert (not difference("y", actual, np.asarray(expected), Tolerance(None, None))) == agrees


def test_a_reference_takes_all_the_arguments_or_none(device, module):
    arguments = module.scale, X, np.zeros_like(X), N
    assert statuses(autotune(*arguments, reference=lambda: 3 * X, **COVER)) == ["ok"]
    assert statuses(autotune(*arguments, reference=lambda: 4 * X, **COVER)) == ["disagrees"]
    with pytest.raises(nbgpu.ArgumentError, match=r"takes \(x\), but is called with .*\(x, y, n\)"):
        autotune(*arguments, reference=lambda x: 3 * x, **COVER)


def test_it_says_when_the_comparison_could_not_fail(device, module):
    warning = "held the answer from the start"
    arguments = module.scale, X, 3 * X, N
    assert warning in repr(autotune(*arguments, reference=3 * X, block_dim=[8, 16], grid_dim=1, **QUICK))
    assert warning not in repr(autotune(*arguments, reference=3 * X, **COVER))


def test_the_tools_take_a_partial_as_bench_does(device, module):
    launch = functools.partial(module.scale, X, np.zeros_like(X), grid_dim=4, block_dim=64)
    assert statuses(autotune(launch, N, block_dim=[32, 64], reference=3 * X, **QUICK)) == ["disagrees", "ok"]
    assert nbgpu.profile(launch, N).totals.global_sectors == 2 * -(-X.nbytes // 32)
    assert len(nbgpu.memory_map(launch, n=N).arrays["y"].touches) == 64
    with pytest.raises(nbgpu.ArgumentError, match="scale has no regions"):
        nbgpu.timeline(launch, N)


def test_a_wrapped_kernels_constants_are_left_to_its_own_library(simulator, compiled):
    class Wrapped(nbgpu.Kernel):
        def specialize(self, args, named):
            return compiled.scale, args, named

    with pytest.raises(nbgpu.ArgumentError, match=r"triton\.autotune"):
        autotune(Wrapped(compiled, "scale"), X, X, N, template={"BLOCK": [32]}, **COVER)


def test_estimates_rank_them_and_ties_are_admitted(simulator, compiled):
    x, options = np.zeros(2**16, np.float32), {"reference": False, "remember": False, **QUICK}
    space = {"defines": {"STYLE": [1, 0, 5]}, "block_dim": 256, "grid_dim": 256}  # The last two are the same code.
    result = autotune(compiled.scale, x, x.copy(), x.size, **space, **options)
    assert [trial.settings["STYLE"] for trial in result.ties] == [0, 5]
    assert "Cannot tell the best 2 apart" in result.summary and "(estimate)" in repr(result)
    assert [trial.median_ms for trial in result.trials] == [None] * 3


def test_a_launch_too_large_to_simulate_is_ranked_and_said_to_be_unchecked(simulator, compiled):
    x = np.zeros(2**30, np.float32)
    space = {"block_dim": [32, 256], "grid_dim": lambda c: x.size // c.block_dim}
    result = autotune(compiled.scale, x, np.zeros(x.size, np.float32), x.size, **space, remember=False, progress=False)
    assert (result.settings["block_dim"], [trial.was_checked for trial in result.trials]) == (256, [False] * 2)
    assert "2 candidates went unchecked" in result.summary and "Compared" not in result.summary


@pytest.mark.parametrize("children_work", [True, False])
def test_other_processes_give_the_same_estimates(simulator, compiled, monkeypatch, children_work):
    monkeypatch.setattr(remembering, "recall_estimate", lambda key: None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    x = simulator.to_device(np.ones(2**14, np.float32))
    job = Job(compiled.scale, (), compiled.scale.code.values())
    shape = {"block_dim": [8, 256, 2048], "grid_dim": lambda c: x.size // c.block_dim}
    candidates, args = (
        list_candidates(compiled.scale, None, None, shape, None),
        [x, np.zeros(x.size, np.float32), x.size],
    )
    expected = [estimating.rough_estimate(job, args, candidate) for candidate in candidates]
    if children_work:
        monkeypatch.setattr(estimating, "rough_estimate", None)  # Only the children have it.
    else:
        monkeypatch.setattr(estimating, "COMMAND", (sys.executable, "-c", "raise ImportError"))
    with estimating.Estimator(job, Arguments(args), simulator.info, 100) as estimator:
        assert list(estimator.estimates(candidates)) == expected
    assert expected[1] < expected[0] < expected[2] == math.inf


def test_a_budget_is_spent_on_the_most_promising(device, module):
    x, steps = np.ones(2**16, np.float32), []
    space = {"block_dim": [1, 2, 4, 128, 2048, 256], "grid_dim": lambda c: x.size // c.block_dim}
    options = {"reference": 3 * x, "remember": False, "runs": 2, "progress": lambda *step: steps.append(step)}
    result = autotune(module.scale, x, np.zeros_like(x), x.size, budget=2, **space, **options)
    assert statuses(result) == ["not tried"] * 3 + ["ok", "not tried", "ok"]
    assert steps == [(done, 6 + 2) for done in range(9)]


def test_a_budget_finds_the_best_of_a_space_too_large_to_estimate():
    """The estimates are wrong about `b`, and the measurements must put that right."""
    grid = [Settings(a=2**a, b=2**b, c=2**c, d=d) for a, b, c in np.ndindex(9, 9, 9) for d in "xy"]
    chooser, tried = Chooser([Candidate(settings, "", {}, (), {}) for settings in grid], 20), []

    def time(settings, best_b):
        misses = np.log2([settings.a / 8, settings.b / best_b, settings.c / 64])
        return (1 + 0.05 * misses @ misses) * (1.3 if settings.d == "x" else 1)

    assert list(chooser.estimate(lambda batch: [time(item.settings, 4) for item in batch]))[-1] == 320
    for index in chooser:
        tried.append(time(grid[index], 16))
        chooser.learn(index, tried[-1])
    assert (len(tried), min(tried)) == (20, 1)


def test_a_remembered_search_tells_maps_textures_and_structs_apart(simulator, compiled):
    x, job = np.zeros((64, 64), np.float32), Job(compiled.scale, (), {})
    values = [nbgpu.TensorMap(x, (8, 8)), nbgpu.TensorMap(x, (16, 8)), nbgpu.Texture(x), nbgpu.Texture(x[:8])]
    values += [{"rows": 1, "columns": 2}, {"columns": 1, "rows": 2}]
    candidate = Candidate(Settings(), "", {}, (), {})
    assert len({remembering.estimate_key(job, candidate, [value], simulator.info) for value in values}) == len(values)


def test_a_search_is_remembered_until_something_changes(device, module):
    def search(n=N - 1, factor=3, **options):
        x = X[:n]
        return autotune(module.scale, x, 0 * x, n, defines={"STYLE": [2, 0]}, reference=factor * x, **COVER, **options)

    first, again = search(), search()
    assert again.is_remembered and "Remembered" in again.summary and again.trials == first.trials
    assert again.settings["STYLE"] == 0
    assert not search(remember=False).is_remembered
    assert statuses(search(factor=4)) == ["disagrees"] * 2  # The winner no longer passes.
    module.variable("factor")[...] = 4
    assert statuses(search(factor=4)) == ["disagrees", "ok"]
    assert search(factor=4, n=100).trials[0].reason.endswith("(1 of 100 differ)")
