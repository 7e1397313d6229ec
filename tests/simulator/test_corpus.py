import contextlib

import pytest

import nbgpu
from tests.simulator.corpus import CASES
from tests.simulator.corpus.bugs import BUGS, GUARDED_BUGS

# That kernel counts on lockstep. Any other warning is a false alarm.
pytestmark = pytest.mark.filterwarnings("error::nbgpu.KernelWarning", "ignore:volatile_tail:nbgpu.KernelWarning")


@pytest.mark.parametrize("name", CASES)
def test_a_correct_kernel_gives_the_right_answer_and_no_alarm(device, name):
    CASES[name].run()


@pytest.mark.filterwarnings("ignore::nbgpu.CompileWarning")
@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught_at_its_line_in_the_same_words_each_time(simulator, optimize, name):
    bug, reports = BUGS[name], set()
    for is_optimized in (False, True):
        optimize(is_optimized)
        with pytest.raises(bug.kind) as caught:
            bug.case.run()
        assert caught.value.line == bug.line, caught.value
        reports.add(str(caught.value))
    assert len(reports) == 1


@pytest.mark.parametrize("spec", ["sim:B200", "sim:T4"])
def test_other_architectures_raise_no_alarm(spec):
    """The compiler writes quite different PTX for these. The slowest to compile are left out."""
    nbgpu.set_device(spec)
    for name in CASES.keys() - {"message", "cub_collectives", "groups", "split_barrier", "pipeline", "semaphore"}:
        CASES[name].run()


@pytest.mark.filterwarnings("ignore::nbgpu.CompileWarning")
@pytest.mark.parametrize("name", GUARDED_BUGS)
def test_guards_on_a_gpu_report_what_the_simulator_does(gpu, name):
    reports = []
    for device in (gpu, "sim"):
        nbgpu.set_device(device)
        with pytest.raises(BUGS[name].kind) as caught:
            BUGS[name].case.run()
        reports.append((caught.value.line, str(caught.value)))
    assert reports[0] == reports[1]


@pytest.mark.parametrize("name", CASES)
def test_a_debug_build_passes_its_guards_on_a_gpu(gpu, name):
    gpu.check = "always"
    races = name == "unused_lanes"  # Unoptimized, it does read the whole vector.
    with pytest.warns(nbgpu.KernelWarning, match="race") if races else contextlib.nullcontext():
        CASES[name].check(nbgpu.compile(CASES[name].source, options=["-G"])[name])
