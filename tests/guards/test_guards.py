"""Runs the guarded copies on the simulator, whose own checks would catch any access that a guard let through."""

import contextlib

import numpy as np
import pytest

import nbgpu
from nbgpu.backend import BEFORE
from nbgpu.compiler.assembler import Binary, assemble
from nbgpu.guarding.copies import GuardedCopy, assemble_like
from nbgpu.ptx.guards.survey import GuardSurvey
from tests.simulator.corpus import CASES
from tests.simulator.corpus.bugs import BUGS, GUARDED_BUGS
from tests.tensor_cores import mma_bugs, test_tma_checks


def test_correct_kernels_pass_their_guards(guards):
    for case in CASES.values():
        case.run()
    assert len(guards.launches) >= 45


@pytest.mark.filterwarnings("ignore::nbgpu.CompileWarning")
@pytest.mark.parametrize("name", [*GUARDED_BUGS, *mma_bugs.GUARDED])
def test_guards_report_what_the_simulator_does(simulator, simulate_guards, name):
    case = mma_bugs.GUARDED.get(name) or BUGS[name].case
    with pytest.raises(nbgpu.KernelFault) as simulated:
        case.run()
    launches = simulate_guards().launches
    with pytest.raises(simulated.type) as guarded:
        case.run()
    assert (len(launches), guarded.value.line, str(guarded.value)) == (1, simulated.value.line, str(simulated.value))


@pytest.mark.parametrize("bug", test_tma_checks.GUARDED)
def test_guards_report_a_bad_copy_as_the_simulator_does(simulator, simulate_guards, bug):
    with pytest.raises(nbgpu.KernelFault) as simulated:
        test_tma_checks.run_copies(bug)
    launches = simulate_guards().launches
    with pytest.raises(simulated.type) as guarded:
        test_tma_checks.run_copies(bug)
    assert (len(launches), str(guarded.value)) == (1, str(simulated.value))


def test_correct_copies_pass_their_guards(guards):
    test_tma_checks.run_copies("NONE")
    assert len(guards.launches) == 1


@pytest.mark.parametrize("index", ["i", "unsigned(i)"])
@pytest.mark.parametrize("shift", [-3, 0, 2])
def test_an_index_passes_just_where_it_is_inside(guards, index, shift):
    poke = nbgpu.compile(f"__global__ void poke(short* data, int i) {{ (data + {index})[{shift}] = 1; }}").poke
    passed = []
    for i in range(-5, 12):
        with contextlib.suppress(nbgpu.OutOfBounds):
            poke(np.zeros(5, np.int16), i, grid_dim=1, block_dim=1)
            passed.append(i)
    assert len(guards.launches) == 17
    assert passed == [i for i in range(-5, 12) if 0 <= i + shift < 5 and (i >= 0 or index == "i")]


def test_the_guarded_copy_shares_the_modules_variables_whatever_their_names(guards):
    module = nbgpu.compile("""__device__ int p, g_count[2]; __constant__ int c[3] = {4, 5, 6};
    __global__ void k(int i) {
      asm("{ .reg .pred p; .reg .b32 c; setp.eq.s32 p, %0, 9; mov.b32 c, 0; selp.b32 %0, c, %0, p; }" : "+r"(i));
      p += c[i], g_count[1] += c[0];
    }""")
    module.k(2, grid_dim=1, block_dim=1)
    assert (module.variable("p").to_numpy(), module.variable("g_count")[1], guards.launches) == (6, 4, ["first"])
    with pytest.raises(nbgpu.OutOfBounds, match=r"reads c\[3\], but c has 3"):
        module.k(3, grid_dim=1, block_dim=1)


def test_a_pointer_into_the_middle_of_an_array_has_the_whole_arrays_bounds(guarded_device):
    x, kernel = (
        guarded_device.to_device(np.zeros(8, np.int32)),
        nbgpu.compile("__global__ void k(int* x, int i) { x[i] = 1; }").k,
    )

    def poke(i):
        launch = kernel.prepare(guarded_device.backend, (x, i), {"grid_dim": 1, "block_dim": 1}, "auto")
        launch.packing.bytes[:8] = (x.address + 12).to_bytes(8, "little")
        launch.packing.sizes |= {0: 20, BEFORE: 12}
        launch.run()

    for i in (-3, 4):
        poke(i)
    for i in (-4, 5):
        with pytest.raises(nbgpu.OutOfBounds, match="has 8 elements"):
            poke(i)
    assert x.to_numpy().tolist() == [1, 0, 0, 0, 0, 0, 0, 1]


def test_a_guarded_copy_assembles_where_an_instruction_refuses_a_limit_on_registers(simulator):
    source = """__global__ void k(double* x) {
      asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%4}, {%4}, {%0,%1,%2,%3};"
          : "+d"(x[0]), "+d"(x[1]), "+d"(x[2]), "+d"(x[3]) : "d"(x[4])); }"""
    plain = Binary.of(assemble(nbgpu.compile(source).k.ptx, "sm_90a"))
    (symbol,) = plain.resources
    text = GuardedCopy(GuardSurvey(plain.program, symbol, (0,)), False).program.text
    assert Binary.of(assemble_like(plain, [symbol], simulator.info, text)).resources[symbol].registers <= 64
