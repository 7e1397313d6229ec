"""Vector code must leave just what scalar code does: the same results, and the same reports."""

import os
import random
import uuid

import numpy as np
import pytest

import nbgpu
from nbgpu.native import U64, Items, jit
from nbgpu.simulator import launch
from nbgpu.simulator.codegen import lanes
from nbgpu.simulator.executable import Executable
from nbgpu.simulator.settings import launch_settings

pytestmark = pytest.mark.skipif(not jit.has_masked_vectors(), reason="this processor runs no vector code")

# With `bug` zero, no statement has a race or a fault.
FRAME = """
__global__ void program(const unsigned* input, const uint4* wide, unsigned* out, unsigned short* narrow,
                        unsigned* rows, unsigned* pairs, int bug) {
  __shared__ unsigned tile[129];
  unsigned t = threadIdx.y * blockDim.x + threadIdx.x, n = blockDim.x * blockDim.y, i = blockIdx.x * n + t;
  unsigned warp = ~0u >> (32 - min(32u, n - t / 32 * 32)), a = input[i], b = t, c = blockIdx.x;
  if (bug != 1 || t %% 23 != 20) tile[t] = a * 3;
  %s
  out[i] += a ^ b * 3 ^ c * 5;
}"""
EXPRESSIONS = [
    *(f"({{0}} {operator} {{1}})" for operator in "+-*^|"),
    *("({0} / ({1} | 1))", "unsigned(int({0}) % int({1} % 50 + 1))", "({0} >> {1} % 32)", "__umulhi({0}, {1})"),
    *("unsigned(__clz({0}))", "unsigned(1ull * {0} * {1} / ({0} | 5ull))", "({0} < {1} ? {0} + 1 : {1})"),
    *("__float_as_uint(__fmaf_rn(float({0} % 1000), 0.37f, float(int({1}))))", "unsigned(__dsqrt_rn(double({0})))"),
    *("input[{0} % 64]", "input[t + c % 2]", "input[threadIdx.y]", "input[2 * t]", "wide[t].y", "tile[t]", "out[i]"),
    *("input[3 * t + 1]", "input[(unsigned char)(t + 250)]", "input[t - 6 & 255]", "rows[5 * i]"),
]
STATEMENTS = [
    *("{v} = {0};", "{v} += {0};", "tile[t] += {0};", "out[i] ^= {0};", "narrow[i] = {0};"),
    *("if (t > 2) out[i - (bug == 2 && {0} % 9 == 0)] += 1;", "{v} += input[t + (bug == 3 && {0} % 16 == 0) * 999];"),
    *("rows[5 * i + 1] = {0};", "rows[5 * i + 2 + 3 * (bug == 2 && t < 6)] += {0};"),
    "pairs[2 * i + (bug == 3) * 700] ^= {0};",
]
TOGETHER = [
    "{v} += __shfl_up_sync(warp, {0}, 3);",
    "{v} ^= __ballot_sync(warp, {0} % 3 == 0);",
    "{v} += __syncthreads_count({0} & 1);",
    *(
        f"__syncthreads(); {{v}} += {read}; if (bug != 4) __syncthreads();"
        for read in ("tile[0]", "(t >= 5 ? tile[t - 5] : 0)", "tile[n - 1 - t]", "tile[t / 2] + tile[(t + 1) % n]")
    ),
    "__syncwarp(warp); {v} += t % 32 ? tile[t - 1] : 0; if (bug != 4) __syncwarp(warp);",
]
IS_OPTIMIZED = Executable.is_optimized
SHAPES = [(7, 1), (32, 1), (50, 1), (128, 1), (16, 6), (8, 8)]
BLOCKS, BUGS = 3, 5
SEEDS = int(os.environ.get("NBGPU_FUZZ_SEEDS", 6))


class Writer(random.Random):
    def expression(self, depth=2):
        if depth == 0 or self.random() < 0.3:
            return self.choice([*"abcabct", f"{self.getrandbits(self.choice([3, 32]))}u"])
        return self.choice(EXPRESSIONS).format(self.expression(depth - 1), self.expression(depth - 1))

    def condition(self):
        forms = ["{0} % 3 == 0", "{0} < {1}", "t < {0} % 128", "c % 2", "t & 16", "t > 4"]
        return self.choice(forms).format(self.expression(1), self.expression(0))

    def block(self, depth, together=False, in_loop=False):
        return "{ " + "\n".join(self.statement(depth, together, in_loop) for _ in range(self.randint(1, 3))) + " }"

    def statement(self, depth, together, in_loop):
        nested = ["if", "loop", *["rounds"] * together] * (depth > 0)
        match self.choice(["plain"] * 2 + ["together"] * 2 * together + ["jump"] * in_loop + nested):
            case "jump":
                return f"if ({self.condition()}) {self.choice(['break', 'continue'])};"
            case "if":
                return f"if ({self.condition()}) " + " else ".join(self.block(depth - 1, False, in_loop) for _ in "ab")
            case "loop" | "rounds" as kind:
                count = f"{self.expression(1)} % 5" if kind == "loop" else "blockIdx.x + 1"
                body = self.block(depth - 1, kind == "rounds", kind == "loop")
                return f'_Pragma("unroll 1") for (unsigned k = {count}; k--;) {body}'
            case kind:
                return self.choice(STATEMENTS if kind == "plain" else TOGETHER).format(
                    self.expression(), v=self.choice("abc")
                )


def random_kernel(seed):
    writer = Writer(seed)
    return nbgpu.compile(FRAME % "\n".join(writer.statement(2, True, False) for _ in range(4)), options=["-w"]).program


def outcome(kernel, shape, bug):
    numbers = np.random.default_rng(0).integers(1 << 32, size=1024, dtype=np.uint32)
    out, narrow = numbers[: BLOCKS * 128].copy(), np.zeros(BLOCKS * 128, np.uint16)
    rows, pairs = np.resize(numbers, 5 * BLOCKS * 128), numbers[: 2 * BLOCKS * 128].copy()
    inputs = map(nbgpu.context().to_device, (numbers[:512], numbers[512:].reshape(-1, 4)))
    try:
        kernel(*inputs, out, narrow, rows, pairs, bug, grid_dim=BLOCKS, block_dim=shape)
    except nbgpu.KernelFault as error:
        return str(error)
    return [array.tolist() for array in (out, narrow, rows, pairs)]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_kernel_does_the_same_in_both(simulator, optimize, monkeypatch, seed):
    if seed % 2:  # Its loops then count as long.
        monkeypatch.setattr(launch, "LOOP_BUDGET", 25)
        monkeypatch.setattr(launch, "FUEL", 2000)
    kernel, outcomes = random_kernel(seed), []
    for is_optimized in (False, True):
        optimize(is_optimized)
        outcomes.append([outcome(kernel, shape, bug) for shape in SHAPES for bug in range(BUGS)])
    assert outcomes[0] == outcomes[1]
    assert not any(isinstance(item, str) for item in outcomes[0][::BUGS])


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_kernel_agrees_with_a_gpu(gpu, optimize, seed):
    optimize(True)
    expected = [outcome(random_kernel(seed), shape, 0) for shape in SHAPES]
    nbgpu.set_device("sim")
    assert [outcome(random_kernel(seed), shape, 0) for shape in SHAPES] == expected


@pytest.fixture
def run_counted(simulator, optimize, monkeypatch):
    """Runs a body on `x` and `y`. Returns how often vector code was tried, and how often it aborted."""
    counts, write_region = np.zeros(2, np.uint64), lanes.write_region

    def counted(*arguments):
        Items(U64, U64(counts.ctypes.data))[0] += 1
        has_committed = write_region(*arguments)
        Items(U64, U64(counts.ctypes.data))[1] += 1  # Only an abort comes here.
        return has_committed

    def run(body, x, y, blocks=1):
        name = f"k{uuid.uuid4().hex}"  # No cache may serve code that holds this address.
        source = f"__global__ void {name}(int* x, int* y) {{ int t = threadIdx.x, i = blockIdx.x * 64 + t; {body} }}"
        buffers = simulator.to_device(x), simulator.to_device(y)
        nbgpu.compile(source, options=["-w"])[name](*buffers, grid_dim=blocks, block_dim=64)
        x[:], y[:] = (buffer.to_numpy() for buffer in buffers)
        return counts.tolist()

    optimize(True)
    monkeypatch.setattr(lanes, "write_region", counted)
    return run


def test_a_tree_sum_runs_as_vector_code(run_counted):
    x, y = np.arange(64 * 20, dtype=np.int32), np.zeros(20, np.int32)
    body = """__shared__ int s[64]; s[t] = x[i];
        _Pragma("unroll 1") for (int half = 32; half; half /= 2) { __syncthreads(); if (t < half) s[t] += s[t + half]; }
        if (t == 0) y[blockIdx.x] = s[0];"""
    attempts, aborts = run_counted(body, x, y, blocks=20)
    assert y.tolist() == x.reshape(20, 64).sum(axis=1).tolist()
    assert attempts > 400 and aborts <= 2  # The first access to each array fills the TLB.


def test_an_abort_undoes_more_stores_than_the_log_holds(run_counted):
    """Each pass logs two cells and a value, so the log is full before a thread has used its budget of steps."""
    passes = 9000
    x, y = np.ones(64 * passes, np.int32), np.full(1, passes, np.int32)
    attempts, aborts = run_counted('_Pragma("unroll 1") for (int k = 0, n = *y; k < n; k++) x[k * 64 + t] += k;', x, y)
    assert (1 + np.arange(passes) == x.reshape(passes, 64).T).all()
    assert attempts == aborts > 1


def test_code_that_always_aborts_is_seldom_tried(run_counted):
    x, y = np.arange(64 * 500, dtype=np.int32), np.zeros(64 * 500, np.int32)
    attempts, aborts = run_counted("y[i ^ 1] = x[i];", x, y, blocks=500)
    assert (y == x ^ 1).all() and attempts == aborts < 50


def test_a_loop_that_was_preempted_goes_on_in_vector_code(run_counted, monkeypatch):
    monkeypatch.setattr(Executable, "is_optimized", IS_OPTIMIZED)
    passes = 4_000_000
    x, y = np.arange(64, dtype=np.int32), np.full(1, passes, np.int32)
    body = 'unsigned sum = x[t]; _Pragma("unroll 1") for (int k = *y; k; k--) sum = sum * 3 + 1; x[t] = sum;'
    with launch_settings(is_in_program=True):  # A program waits for its builds.
        attempts, aborts = run_counted(body, x, y)
    power = pow(3, passes, 1 << 33)
    assert x.view(np.uint32).tolist() == [(t * power + power // 2) % (1 << 32) for t in range(64)]
    assert attempts > 400 and aborts < 10


def test_widely_spaced_stores_keep_a_loop_in_vector_code(run_counted):
    x, y = np.arange(64 * 8, dtype=np.int32), np.zeros((64 * 8, 8), np.int32)
    body = """int sum = 0; _Pragma("unroll 1") for (int k = 0; k < x[i] % 9; k++) sum += k;
        y[8 * i + 1] = sum, y[8 * i + 6] = i;"""
    attempts, aborts = run_counted(body, x, y, blocks=8)
    assert (y == np.outer(x % 9 * (x % 9 - 1) // 2, np.arange(8) == 1) + np.outer(x, np.arange(8) == 6)).all()
    assert attempts >= 28 and aborts <= 5  # Each page of the shadow is missing at first.


@pytest.mark.parametrize(("kind", "largest"), [("int", "0x7fffffffu"), ("unsigned", "0xffffffffu")])
def test_an_index_that_wraps_within_a_warp_is_out_of_bounds(simulator, optimize, kind, largest):
    """Only the second block's wraps, since the first's accesses abort to fill the TLB."""
    optimize(True)
    body = f"""unsigned first = blockIdx.x * ({largest} - 4);
        y[blockIdx.x * 16 + threadIdx.x] = (x - {kind}(first))[{kind}(first + threadIdx.x)];"""
    kernel = nbgpu.compile(f"__global__ void k(int* x, int* y) {{ {body} }}").k
    with pytest.raises(nbgpu.OutOfBounds, match=r"thread \(5, 0, 0\) of block \(1, 0, 0\)"):
        kernel(*(simulator.to_device(np.zeros(32, np.int32)) for _ in "xy"), grid_dim=2, block_dim=16)


def test_a_square_root_gives_a_gpus_nan_when_optimized(device, optimize):
    optimize(True)
    values = np.full(64, -1, np.float32)
    nbgpu.compile("__global__ void k(float* x) { x[threadIdx.x] = sqrtf(x[threadIdx.x]); }").k(
        values, block_dim=64, grid_dim=1
    )
    assert (values.view(np.uint32) == 0x7FFFFFFF).all()
