"""A launch that is cut short must count what the whole launch does, or say that it could not."""

import functools

import numpy as np
import pytest

import nbgpu
from nbgpu.measure.profiling import budget, survey, tracer
from tests.measure.times.launches import LAUNCHES

SOURCE = """
__global__ void counts_on_its_sum(const int* x, int n) {
  int sum = 0;
  for (int i = 0; i < n; i++) sum += x[i];
  if (sum != n) __trap();
}
__device__ __noinline__ void add_up(const int* x, int n, int* total) {
  for (int i = 0; i < n; i++) *total += x[i];
}
__global__ void bound_in_memory(int* x, int n) {
  __shared__ int total;
  total = 0;
  add_up(x, n, &total);
  for (int i = 0; i < total; i++) x[i % n] = i;
}
__global__ void count_down(float* x, unsigned n) {
  float value = *x;
  while (n--) value = value * value + 0.1f;
  *x = value;
}
__global__ void late_atomics(const float* x, float* total, int n) {
  float sum = 0;
  for (unsigned i = 0, place = threadIdx.x; i < n; i++) sum += x[(place = place * 1664525 + 1013904223) >> 20];
  atomicAdd(total, sum);
}
"""
BY_KERNEL = {launch.kernel: launch for launch in LAUNCHES}


@functools.cache
def module():
    return nbgpu.compile(SOURCE)


def launch_of(kernel, *parameters):
    return BY_KERNEL[kernel]._replace(parameters=parameters).bound()


@pytest.fixture(autouse=True)
def small_budget(simulator, monkeypatch):
    monkeypatch.setattr(survey, "MOST_EFFORT", 1 << 16)
    monkeypatch.setattr(survey, "room_for", lambda _: 1 << 13)


@pytest.mark.parametrize(
    ("launch", "how", "effort"),
    [
        (("find_first", 10**6, 7777, 1, 64), "only counted", 16),  # It ends long before its bound.
        (("recurse", 16, 1, 32), "only counted", 16),
        (("straggle", 30000, 1, 256), "only counted", 16),
        (("decay", 4096, 1, 64), "only counted", 16),
        (("two_phases", 20000, 1, 32), "only counted", 16),
        (("call_often", 300, 400, 1, 32), "some of their passes", 20),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_a_long_kernel_cut_short_is_like_the_whole(monkeypatch, launch, how, effort):
    monkeypatch.setattr(survey, "MOST_EFFORT", 1 << effort)
    short, whole = (nbgpu.profile(launch_of(*launch), max_blocks=most) for most in (None, 1))
    assert (how in short.note, short.estimate.is_lower_bound, whole.is_sampled) == (True, False, False)
    for name in ("thread_instructions", "instructions", "flops", "global_sectors", "barriers"):
        assert getattr(short.totals, name) == pytest.approx(getattr(whole.totals, name), rel=0.02)
    assert short.estimate_ms == pytest.approx(whole.estimate_ms, rel=0.25)


@pytest.mark.parametrize(("kernel", "requests"), [("counts_on_its_sum", 9999), ("bound_in_memory", 2 * 9999)])
def test_no_pass_is_skipped_if_the_result_decides_what_follows(kernel, requests):
    report = nbgpu.profile(module()[kernel], np.ones(9999, np.int32), 9999, grid_dim=1, block_dim=1)
    assert report.totals.global_requests == requests


def test_a_counter_may_start_beyond_the_largest_signed_number(monkeypatch):
    monkeypatch.setattr(survey, "MOST_EFFORT", 1 << 20)
    report = nbgpu.profile(module().count_down, np.zeros(1, np.float32), 4 * 10**9, grid_dim=1, block_dim=1)
    assert (report.totals.flops, report.is_incomplete) == (8 * 10**9, False)


def test_a_trace_that_runs_out_of_room_still_has_the_late_phases(monkeypatch):
    launch = functools.partial(module().late_atomics, np.zeros(4096, np.float32), np.zeros(1, np.float32), 400)
    whole = nbgpu.profile(launch, grid_dim=2000, block_dim=32, max_blocks=4)
    monkeypatch.setattr(tracer, "room_for", lambda _: 2000)
    short = nbgpu.profile(launch, grid_dim=2000, block_dim=32, max_blocks=4)
    assert short.bottleneck == whole.bottleneck == "atomics on one address"
    assert short.estimate_ms == pytest.approx(whole.estimate_ms, rel=0.2)


def test_a_sample_that_may_mislead_says_so(monkeypatch):
    monkeypatch.setattr(survey, "MOST_EFFORT", 1 << 20)
    assert "Some branches depend on earlier passes" in nbgpu.profile(launch_of("bounce", 10**8, 1, 32)).note


def test_a_launch_that_cannot_end_in_time_gives_a_lower_bound(monkeypatch):
    monkeypatch.setattr(budget, "FORWARDING_SECONDS", 0.02)
    launch = launch_of("decay", 2**22, 1, 1024)
    report = nbgpu.profile(launch)
    assert (report.estimate.is_lower_bound, report.is_sampled, "ran out of time" in report.note) == (True, True, True)
    for text in (repr(report), repr(nbgpu.bench(launch))):
        assert "at least" in text and "too long to simulate" in text


def test_a_slow_computer_keeps_the_sample_that_it_had_time_for(monkeypatch):
    monkeypatch.setattr(
        budget.CpuTimer,
        "update",
        lambda timer, machine: setattr(timer, "seconds", 9 * (machine.launch.block_count > 1)),
    )
    report = nbgpu.profile(launch_of("count_to", 4, 1000, 32))
    assert (report.sampled_blocks, report.is_incomplete, report.totals.flops) == (1, False, 3 * 4 * 1000 * 32)


def test_a_lower_bound_does_not_win_a_search(monkeypatch):
    monkeypatch.setattr(budget, "FORWARDING_SECONDS", 0.02)
    source = "__global__ void run(double* x) { for (double t = 0; t < END; t++) *x = *x * 0.5 + t; }"
    kernel = nbgpu.compile(source, defines={"END": 1}).run
    result = nbgpu.autotune(kernel, np.ones(1), defines={"END": ["1e15", 9]}, grid_dim=1, block_dim=1, progress=False)
    assert [trial.is_lower_bound for trial in result.ranking] == [False, True]


def test_warps_that_had_time_to_end_stand_for_the_others(monkeypatch):
    monkeypatch.setattr(budget, "FORWARDING_SECONDS", 0)

    def update(timer, machine):  # The time is up once two warps have ended.
        timer.seconds = float(machine.launch.blocks_done == 0 and not machine.workspace.warps["alive"][:2].any())

    monkeypatch.setattr(budget.CpuTimer, "update", update)
    report = nbgpu.profile(launch_of("oscillate", 20, 1, 1024))
    assert ("stand for the others" in report.note, report.estimate.is_lower_bound) == (True, False)
    assert report.totals.flops == pytest.approx(1024 * 20000 * 5, rel=0.001)


@pytest.mark.parametrize(
    ("launch", "wait"), [(("relay", 50), "spin"), (("take_turns", 2, 4), "spin"), (("idle", 10**5), "clock")]
)
def test_a_wait_of_unknown_length_gives_a_lower_bound(launch, wait):
    assert wait in nbgpu.profile(launch_of(*launch), max_blocks=50).estimate.left_out


def test_a_grid_barrier_counts_a_poll_or_two_however_long_the_simulator_spins():
    report = nbgpu.profile(launch_of("relax_grid", 2 + 8 * 32, 3, 8, 32), max_blocks=8)
    assert 3 + 2 <= report.totals.global_requests / 3 / 8 <= 3 + 3 and not report.estimate.is_lower_bound
