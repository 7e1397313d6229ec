import contextlib
import functools
import re

import numpy as np
import pytest

import nbgpu
from nbgpu.simulator.exemptions import Exemption
from tests.simulator import exemptions, planted
from tests.simulator.planted import PLANTED

pytestmark = [pytest.mark.usefixtures("simulator"), pytest.mark.filterwarnings("error::nbgpu.KernelWarning")]


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_bug_is_named_at_its_line_and_its_twin_is_clean(name):
    planted.run(name, is_bad=False)
    with pytest.raises(PLANTED[name][0]) as caught:
        planted.run(name, is_bad=True)
    assert type(caught.value) is PLANTED[name][0]
    assert "BUG" in planted.SOURCE.splitlines()[caught.value.line - 1], caught.value


def compiled(body):
    head = "__global__ void k(int* y) { int t = threadIdx.x, b = blockIdx.x; __shared__ int s[256];"
    helpers = """void put(int* s, int x) { s[threadIdx.x] = x; }
        int get(int* s) { return s[127 - threadIdx.x]; }\n"""
    return nbgpu.compile(f"{helpers}{head}\n{body}\n}}", options=["-w"]).k


def test_code_that_counts_on_lockstep_gets_one_warning_and_the_right_answer():
    steps = "".join(f"v[t] += v[t + {gap}];\n" for gap in (32, 16, 8, 4, 2, 1))
    kernel = compiled(f"volatile int* v = s; s[t] = y[t]; __syncthreads();\nif (t < 32) {{ {steps} if (!t) *y = *v; }}")
    with pytest.warns(nbgpu.KernelWarning, match="__syncwarp") as shown:
        for _ in range(2):
            kernel(y := np.arange(64, dtype=np.int32), grid_dim=1, block_dim=64)
            assert y[0] == sum(range(64))
    assert len(shown) == 1
    with pytest.raises(nbgpu.DataRace):
        kernel(y, grid_dim=1, block_dim=64, check="strict")


def test_threads_may_take_turns_to_store_the_same_value():
    body = "for (int i = 0; i < y[1]; i++) *(volatile int*)y = 1, y[2] = 1 + __shfl_sync(~0u, y[3], 0);"
    compiled(body)(y := np.array([0, 3, 0, 0], np.int32), grid_dim=2, block_dim=64)
    assert y.tolist() == [1, 3, 1, 0]


def test_a_local_struct_may_be_copied_with_its_padding_but_an_unset_number_may_not():
    body = "struct S { char a; int b; } own[2]; for (auto& item : own) item.a = 1, item.b = 7; memcpy(y, own, 16);"
    compiled(body)(y := np.zeros(4, np.int32), grid_dim=1, block_dim=1)
    assert y[1::2].tolist() == [7, 7]
    with pytest.raises(nbgpu.UninitializedRead, match=r"own\[3\]"):
        compiled("int own[4]; for (int i = 0; i < 3; i++) own[i] = y[i]; *y = own[3];")(y, grid_dim=1, block_dim=1)


def test_the_unset_end_of_an_array_may_be_compared_and_dropped():
    body = """int own[4], n = y[64]; for (int i = 0; i < 4; i++) if (i < n) own[i] = y[t] - i;
        for (int i = 0; i < 4; i++) { int kept = own[i] > 0 ? own[i] : 0; if (i < n) y[t] += kept; }"""
    compiled(body)(y := np.full(65, 2, np.int32), grid_dim=1, block_dim=64)
    assert y.tolist() == [5] * 64 + [2]


# Correct code that is one step from a bug. Each runs 64 threads.
LOOK_ALIKES = {
    "dropped": "float x; if (t < 5) x = y[t]; float kept = x > 0 ? x : 0; if (t < 5) y[t] = kept;",
    "late_fence": """while (atomicCAS(y, 0, 1)) {} int own = y[100 + t]; __threadfence();
        y[1] += own + 1; __threadfence(); atomicExch(y, 0);""",
    "claimed_slot": """for (int key = t % 12, slot = key % 8;;) { int state = atomicCAS(y + slot, 0, 1);
        if (!state) { y[64 + slot] = key; __threadfence(); atomicExch(y + slot, 2); break; }
        if (state == 2 && w[64 + slot++] == key) break; }""",
    "shared_offset": """__shared__ int offset; if (!t) offset = y[0] + 8; __syncthreads();
        int* __restrict__ out = y + offset; out[t] = 1;""",
    "flag_passed_on_by_a_vote": """if (t == 63) { y[1] = 5; __threadfence(); w[0] = 1; }
        if (t < 32) { while (__any_sync(~0u, w[0] == 0)) {} __threadfence(); y[2 + t] = y[1]; }""",
    "flag_passed_on_in_shared_memory": """if (t == 63) { y[1] = 5; __threadfence(); w[0] = 1; }
        do { __syncthreads(); if (!t) s[0] = w[0]; __syncthreads(); } while (!s[0]); y[2 + t] = y[1];""",
    "peek_at_maximum": "if (y[0] < t) atomicMax(y, t);",
    "peek_at_bit": "if (!(y[t / 32] & 1 << t % 8)) atomicOr(y + t / 32, 1 << t % 8);",
    "peek_through_a_pointer": "int* p = &y[y[99] + t / 8]; if (*p > -t) atomicMin(y + (t / 8 + y[99]), -t);",
    "peek_in_a_loop": "for (int i = 0; i < y[99] + 3; i++) if (y[i] < t) atomicMax(&y[i], t);",
}


@pytest.mark.parametrize("options", [[], ["-G"]], ids=["optimized", "-G"])
def test_look_alikes_of_bugs_are_clean(options):
    names = [name for name in LOOK_ALIKES if not options or name.startswith(("peek", "flag"))]
    source = "".join(planted.kernel_text(name, LOOK_ALIKES[name], False) for name in names)
    module = nbgpu.compile(source, options=["-w", *options])
    for name in names:
        module[name](np.zeros(256, np.int32), grid_dim=1, block_dim=64)


@pytest.mark.parametrize("options", [[], ["-G"]], ids=["optimized", "-G"])
@pytest.mark.parametrize("is_bad", [False, True])
def test_a_flag_or_an_atomic_in_one_array_excuses_no_other_in_a_called_function(options, is_bad):
    source = f"""__noinline__ __device__ void fold(volatile int* s, int t, int n) {{ if (t < n) s[t] += s[t + n]; }}
    __noinline__ __device__ void await(volatile int* flag) {{ while (!*flag) {{}} }}
    __global__ void k(int* y, int* flag) {{ __shared__ int s[128]; int t = threadIdx.x;
      if (t == 127) atomicExch(flag, 1); else if (!t) await(flag);
      s[t] = 1; __syncthreads();
      for (int gap = 64; gap; gap /= 2) {{ fold(s, t, gap); {"" if is_bad else "__syncthreads();"} }}
      if (!t) atomicAdd(y, s[0]); }}"""
    with pytest.raises(nbgpu.DataRace, match=r"race on s\[") if is_bad else contextlib.nullcontext():
        nbgpu.compile(source, options=options).k(*np.zeros((2, 1), np.int32), grid_dim=1, block_dim=128)


@pytest.mark.parametrize("options", [[], ["-G"]], ids=["optimized", "-G"])
@pytest.mark.parametrize("atomic", ["atomicMax", "atomicOr"])
def test_a_load_of_another_element_than_the_atomics_is_no_peek(options, atomic):
    source = f"__global__ void k(int* y) {{ int t = threadIdx.x; if (y[63 - t] < 9) {atomic}(&y[t], 1); }}"
    with pytest.raises(nbgpu.DataRace):
        nbgpu.compile(source, options=options).k(np.zeros(64, np.int32), grid_dim=1, block_dim=64)


def test_lockstep_covers_plain_accesses_to_a_volatile_array():
    steps = "".join(f"v[t] += v[t + {gap}];\n" for gap in (16, 8, 4, 2, 1))
    kernel = compiled(f"volatile int* v = s; s[t] = y[t]; s[t + 32] = 0;\n{steps} y[t] = s[0] + s[31 - t] * (t == 31);")
    with pytest.warns(nbgpu.KernelWarning, match="__syncwarp"):
        kernel(y := np.arange(32, dtype=np.int32), grid_dim=1, block_dim=32)
    assert y.tolist() == [496] * 31 + [992]


def test_a_hidden_bug_is_raised_at_every_launch_and_leaves_the_arguments_alone():
    kernel, y = compiled("float sum; for (int i = 0; i < 4; i++) sum += y[i]; y[0] = sum;"), X.copy()
    for _ in range(2):
        with pytest.raises(nbgpu.UninitializedRead):
            kernel(y, grid_dim=1, block_dim=1)
    np.testing.assert_array_equal(y, X)


def test_a_quotient_that_is_dropped_is_no_fault():
    compiled("int d = y[t]; s[t] = 12 / d; __syncthreads(); if (d) y[t] = s[t];")(
        y := np.arange(5, dtype=np.int32), grid_dim=1, block_dim=5
    )
    assert y.tolist() == [0, 12, 6, 4, 3]


X = np.arange(128, dtype=np.int32)
# The threads, the body, the barrier that is needed, and the answer. A loop's body has a line of its own.
UNSYNCHRONIZED = {
    "reversal": (128, "s[t] = y[t];\ny[t] = s[127 - t];", "__syncthreads", X[::-1]),
    "swap in a warp": (128, "s[t] = y[t];\ny[t] = s[t ^ 1];", "__syncwarp", X ^ 1),
    "neighbour": (128, "s[t] = y[t];\ny[t] = s[(t + 1) % 128];", "__syncthreads", np.roll(X, -1)),
    "two tiles, filled in branches": (
        128,
        "if (t < 200 - blockDim.x) {\ns[t] = y[t];\n} else {\ns[t] = t;\n}\ns[128 + t] = 1;\n"
        "y[t] = s[127 - t] + s[255 - t];",
        "__syncthreads",
        X[::-1] + 1,
    ),
    "a macro's block, and a switch": (
        128,
        "#define ONCE(i) if (int i = 1)\nONCE(i) {\nswitch (i) { case 1: {\ns[t] = y[t];\n} }\n}\ny[t] = s[127 - t];",
        "__syncthreads",
        X[::-1],
    ),
    "several races within a warp first": (
        128,
        "s[t] = y[t]; s[128 + t] = 0;\nint a = s[t ^ 1] + s[128 + (t ^ 2)] + s[128 + (t ^ 4)];\ny[t] = a + s[t ^ 64];",
        "__syncthreads",
        (X ^ 1) + (X ^ 64),
    ),
    "a copy that refills a tile": (
        128,
        "int sum = 0;\nfor (int i = 0; i < blockDim.x / 64; i++) {\n"
        'asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(int(__cvta_generic_to_shared(s + t))), '
        '"l"(y + t) : "memory");\n'
        'asm volatile("cp.async.wait_all;" ::: "memory"); __syncthreads();\nsum += s[127 - t];\n}\ny[t] = sum;',
        "__syncthreads",
        2 * X[::-1],
    ),
    "a lambda": (
        128,
        "auto flip = [&](int (&own)[256]) -> int {\nown[t] = y[t];\nreturn own[127 - t];\n};\ny[t] = flip(s);",
        "__syncthreads",
        X[::-1],
    ),
    "a loop in a lambda that is an argument": (
        128,
        "int sum = 0, own = y[t];\n[](auto work) { work(); }([&] {\nfor (int i = 0; i < blockDim.x / 32; i++) {\n"
        "s[t] = own + i;\n__syncthreads();\nsum += s[127 - t];\n}\n});\ny[t] = sum;",
        "__syncthreads",
        4 * X[::-1] + 6,
    ),
    "a loop's condition": (
        128,
        "if (!t) s[0] = 3; __syncthreads();\nwhile (s[0] > 0) {\ny[t]++;\nif (!t) s[0]--;\n__syncthreads();\n}",
        "__syncthreads",
        X + 3,
    ),
    "helpers": (
        128,
        "put(s, y[t]);\ny[t] = get(s);",
        "__syncthreads",
        X[::-1],
    ),
    "tree sum in a branch, read by all": (
        128,
        "s[t] = y[t]; __syncthreads();\nfor (int gap = 1; gap < blockDim.x; gap *= 2) {\n"
        "if (t % (2 * gap) == 0) {\ns[t] += s[t + gap];\n}\n}\ny[t] = s[0];",
        "__syncthreads",
        np.full(128, X.sum()),
    ),
    "two tiles, one of them within warps": (
        128,
        "int sum = 0, own = y[t];\nfor (int i = 0; i < blockDim.x / 64; i++) {\ns[t] = own + i;\ns[128 + t] = i;\n"
        "__syncthreads();\nsum += s[t ^ 1] + s[255 - t];\n}\ny[t] = sum;",
        "__syncthreads",
        2 * (X ^ 1) + 2,
    ),
    **{
        f"tree sum from {start}": (
            128,
            f"s[t] = y[t]; __syncthreads();\nfor (int gap = {start}; gap; gap /= 2) {{\n"
            "if (t < gap) s[t] += s[t + gap];\n}\nif (!t) *y = s[0];",
            "__syncthreads",
            np.r_[X.sum(), X[1:]],
        )
        for start in ("64", "blockDim.x / 2")
    },
    **{
        f"tile loop of {rounds}": (
            128,
            f"int sum = 0, own = y[t];\nfor (int i = 0; i < {rounds}; i++) {{\ns[t] = own + i;\n__syncthreads();\n"
            "sum += s[127 - t];\n}\ny[t] = sum;",
            "__syncthreads",
            4 * X[::-1] + 6,
        )
        for rounds in ("4", "blockDim.x / 32")
    },
}


@pytest.mark.parametrize("name", UNSYNCHRONIZED)
def test_the_advised_barrier_cures_the_race(name):
    threads, body, needed, expected = UNSYNCHRONIZED[name]
    with pytest.raises(nbgpu.DataRace) as caught:
        compiled(body)(X.copy(), grid_dim=1, block_dim=threads)
    barrier, line = re.search(r"`(__sync\w+)\(\)`,? after line (\d+)", str(caught.value)).groups()
    assert barrier == needed and "atomic" not in str(caught.value)
    assert ("next round" in str(caught.value)) == ("for" in body)
    lines = body.splitlines()
    lines.insert(int(line) - 3, f"{barrier}();")
    compiled("\n".join(lines))(y := X.copy(), grid_dim=1, block_dim=threads)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("order", [1, -1], ids=["the write first", "the read first"])
def test_a_race_between_the_arms_of_an_if_is_cured_by_splitting_it(order):
    arms = dict(zip((5, 7), [("t < 64", "s[t] = y[t];"), ("t >= 64", "y[t] = s[t - 64];")][::order]))
    with pytest.raises(nbgpu.DataRace) as caught:
        compiled(f"if ({arms[5][0]}) {{\n{arms[5][1]}\n}} else {{\n{arms[7][1]}\n}}")(
            X.copy(), grid_dim=1, block_dim=128
        )
    first, barrier, second = re.search(r"one for line (\d), then `(.*)`, .* line (\d)", str(caught.value)).groups()
    cured = "if ({}) {} {}; if ({}) {}".format(*arms[int(first)], barrier, *arms[int(second)])
    compiled(cured)(y := X.copy(), grid_dim=1, block_dim=128)
    np.testing.assert_array_equal(y, X % 64)


def test_a_race_with_a_condition_is_told_to_work_it_out_first():
    with pytest.raises(nbgpu.DataRace, match="condition of line 5 in a variable"):
        compiled("s[t] = y[t]; __syncthreads();\nif (s[127 - t] > 0) {\ns[t] = 0;\n}\n__syncthreads(); y[t] = s[t];")(
            X.copy(), grid_dim=1, block_dim=128
        )


def test_a_barrier_that_leaves_one_thread_out_is_named():
    with pytest.raises(nbgpu.DataRace, match=r"barrier of line 5 does not hold both threads: use `__syncwarp\(\)`"):
        compiled("s[t] = y[t];\n__syncwarp(0xFF << t / 8 * 8);\ny[t] = s[t ^ 8];")(X.copy(), grid_dim=1, block_dim=32)


MEETING = """int i = blockIdx.x * 64 + t; y[i] = i;
__threadfence(); %s
if (!t) { atomicAdd(y + 511, 1); while (atomicAdd(y + 511, 0) < 2) {} } %s
y[128 + i] = y[127 - i];"""


@pytest.mark.parametrize(
    ("body", "cure", "cured"),
    [
        ("if (!t && !blockIdx.x) *y = 0;\natomicAdd(y, t);", "before the launch", "atomicAdd(y, t);"),
        (
            "int i = blockIdx.x * 64 + t, left = y[(i + 127) % 128];\ny[i] = left + i;",
            "a second launch",
            "int i = blockIdx.x * 64 + t; y[128 + i] = y[(i + 127) % 128] + i;",
        ),
        (MEETING % ("", "__syncthreads();"), "after the others' fences", MEETING % (("__syncthreads();",) * 2)),
        (MEETING % ("__syncthreads();", ""), "again after that wait", MEETING % (("__syncthreads();",) * 2)),
    ],
    ids=["a first value", "a shift in place", "raising a flag", "waiting for it"],
)
def test_a_race_between_blocks_gets_a_cure_that_reaches_them(body, cure, cured):
    with pytest.raises(nbgpu.DataRace, match=cure):
        compiled(body)(np.zeros(512, np.int32), grid_dim=2, block_dim=64)
    compiled(cured)(np.zeros(512, np.int32), grid_dim=2, block_dim=64)


def test_a_race_between_cases_is_told_to_split_the_switch():
    with pytest.raises(nbgpu.DataRace, match=r"`switch` of line 4 .* one for line 5, then .* one for line 6"):
        body = "switch (t / 64) {\ncase 0: s[t] = y[t]; break;\ndefault: y[t] = s[t - 64];\n}"
        compiled(body)(X.copy(), grid_dim=1, block_dim=128)


def test_a_division_by_zero_is_named_before_the_race_that_it_causes():
    with pytest.raises(nbgpu.KernelFault, match="by zero"):
        compiled("y[128 + 2 * t * (t != 7) + 1 % (y[t] - 7)] = 1;")(
            np.arange(512, dtype=np.int32), grid_dim=1, block_dim=128
        )


def test_a_scan_in_place_is_told_to_read_first():
    body = """s[t] = 1; for (int gap = 1; gap < blockDim.x; gap *= 2) { __syncthreads();
        if (t >= gap) s[t] += s[t - gap];\n}"""
    with pytest.raises(nbgpu.DataRace, match="Read into a variable"):
        compiled(body + "y[t] = s[t];")(X.copy(), grid_dim=1, block_dim=128)


@pytest.mark.parametrize(
    ("body", "atomic"),
    [("int old = y[0];\ny[0] = old + t;", "atomicAdd"), ("if (y[t / 2] < 999) {\ny[t / 2] = 999 + t;\n}", "atomicCAS")],
)
def test_an_update_over_two_lines_is_told_to_use_an_atomic(body, atomic):
    with pytest.raises(nbgpu.DataRace, match=atomic) as caught:
        compiled(body)(X.copy(), grid_dim=1, block_dim=128)
    assert "__sync" not in str(caught.value)


REFILL = """__shared__ alignas(16) int tile[64]; __shared__ gpu::Mbarrier filled, read; int sum = 0;
    if (!t) filled.init(1), read.init(64), gpu::fence_async_shared(); __syncthreads();
    for (int i = 0; i < 2; i++) {{
      if (!t) filled.arrive_expect_tx(256), gpu::tma::copy(tile, y + 64 * i, 64, filled);
      filled.wait(i); sum += tile[t]; {} }}
    y[128 + t] = sum;"""
TILES = "__shared__ gpu::SharedTile<float, 64, 8, 32> tile; wgmma::Accumulator<float, 64> d = {};"
# The blocks and their threads, and the body.
EXCUSED = {
    Exemption.SAME_VALUE: (1, 64, "y[0] = 1;"),
    Exemption.UNFENCED_READER: (2, 1, """if (b) { while (!w[0]) {} y[2] = y[1]; }
        else y[1] = 5, __threadfence(), w[0] = 1;"""),
    Exemption.SHUFFLED_FLAG: (2, 32, """if (!b) { if (!t) y[1] = 5, __threadfence(), w[0] = 1; return; }
        if (!t) { while (!w[0]) {} __threadfence(); } y[2 + t] = y[1 + __shfl_sync(~0u, t, 0)];"""),
    Exemption.RELAYED_FLAG: (3, 1, """if (b == 0) y[2] = 5, __threadfence(), w[0] = 1;
        if (b == 1) { while (!acquire(y)) {} w[1] = 1; }
        if (b == 2) { while (!w[1]) {} __threadfence(); y[3] = y[2]; }"""),
    Exemption.SHARED_FENCE: (2, 64, """if (b) { while (!w[0]) {} __threadfence(); y[100 + t] = y[1 + t]; return; }
        y[1 + t] = t; __threadfence(); __syncthreads(); if (!t) w[0] = 1;"""),
    Exemption.PEEK: (1, 64, "if (y[0] < t) y[1 + t] = atomicExch(y, t);"),
    Exemption.COUNTER_RESET: (4, 1, "if (atomicAdd(y, 1) == 3) y[0] = 0;"),
    Exemption.DIFFERENT_BARRIERS: (1, 64, """if (t < 32) { y[t] = 1; asm volatile("bar.sync 0; // one"); }
        else { asm volatile("bar.sync 0; // two"); y[t] = 2; }"""),
    Exemption.GROUP_SCRATCH: (1, 128, """namespace cg = cooperative_groups;
        auto tile = cg::tiled_partition<64>(cg::this_thread_block());
        y[t] = cg::reduce(tile, cg::reduce(tile, t, cg::plus<int>()) + t, cg::plus<int>());"""),
    Exemption.LOOSE_ARRIVAL: (1, 96, """__shared__ gpu::Mbarrier first, second;
    if (!t) first.init(1), second.init(1); __syncthreads();
    if (t == 0) s[0] = y[9] + 5, first.arrive();
    if (t == 32) { first.wait(0); asm volatile("mbarrier.arrive.relaxed.cta.b64 _, [%0];" :: "l"(&second)); }
    if (t == 64) { second.wait(0); *y = s[0]; }"""),
    Exemption.PIPELINE_REFILL: (1, 64, REFILL.format("read.arrive(); if (!t) read.wait(i);")),
    Exemption.FIRST_FILL: (1, 64, """__shared__ alignas(16) int tile[64]; __shared__ gpu::Mbarrier filled; tile[t] = t;
        if (!t) filled.init(1); gpu::fence_async_shared(); __syncthreads(); y[64 + t] = tile[63 - t]; __syncthreads();
        if (!t) filled.arrive_expect_tx(256), gpu::tma::copy(tile, y, 64, filled); filled.wait(0);"""),
    Exemption.COPIED_OPERAND: (1, 128, f"""{TILES} gpu::async_copy<4>(&tile(t / 2, t % 2 * 4), (float*)y);
        gpu::async_copy_wait_all(); __syncthreads(); wgmma::fence(d);
        wgmma::multiply(d, wgmma::describe<gpu::Major::k>(tile), wgmma::describe<gpu::Major::k>(tile));
        wgmma::commit(); wgmma::wait<0>(d); y[4 + t] = d[0];"""),
    Exemption.REWRITTEN_FRAGMENT: (1, 128, f"""{TILES} for (int i = 0; i < 4; i++) tile(t / 2, t % 2 * 4 + i) = 1;
        gpu::fence_async_shared(); __syncthreads(); wgmma::Fragment<float> a = {{}};
        _Pragma("unroll 1") for (int i = 0; i < 2 + y[0]; i++) {{ for (auto& word : a.registers) word += y[1];
          wgmma::fence(d, a); wgmma::multiply(d, a, wgmma::describe<gpu::Major::k>(tile)); wgmma::commit();
          __syncthreads(); }}
        wgmma::wait<0>(d); y[4 + t] = d[0];"""),
}  # fmt: skip
TENSOR_MEMORY = """__shared__ tcgen05::Allocation<32> memory; __shared__ gpu::SharedTile<float, 128, 8, 32> tile;
    __shared__ gpu::SharedTile<float, 32, 8, 32> other; __shared__ gpu::Mbarrier done; if (!t) done.init(1);
    for (int i = t; i < 1024; i += 64) tile(i / 8, i % 8) = other(i / 8 % 32, i % 8) = 1; gpu::fence_async_shared();
    if (t < 32) tcgen05::allocate(memory); tcgen05::barrier();
    auto own = memory.address.for_warp(); tcgen05::store(own, gpu::Vector<int, 1>{{t}}); tcgen05::wait_store();
    auto loaded = tcgen05::load<int, 1>({address}); {wait} y[t] = loaded[0]; {barrier}
    tcgen05::Accumulator<float, 128, 32> d{{memory.address}}; constexpr auto k = gpu::Major::k;
    if (!t) tcgen05::multiply(d, tcgen05::describe<k>(tile), tcgen05::describe<k>(other), false), tcgen05::commit(done);
    done.wait(0); if (t < 32) tcgen05::free(memory);"""
CORRECT = {"address": "own", "wait": "tcgen05::wait_load();", "barrier": "tcgen05::barrier();"}
EXCUSED_ON_BLACKWELL = {
    exemption: (1, 64, TENSOR_MEMORY.format_map(CORRECT | change))
    for exemption, change in {
        Exemption.RELAXED_CLUSTER_ARRIVAL: {"barrier": "gpu::cluster::sync_relaxed();"},
        Exemption.USED_TENSOR_LOAD: {"wait": ""},
        Exemption.IMPLIED_LANES: {"address": "memory.address"},
    }.items()
}


@functools.cache
def excused():
    head = """#include <cooperative_groups.h>
        #include <cooperative_groups/reduce.h>
        #include <nbgpu/tma.cuh>
        #include <nbgpu/wgmma.cuh>
        namespace wgmma = gpu::wgmma;
        int acquire(int* p) { int v; asm volatile("ld.acquire.gpu.b32 %0, [%1];" : "=r"(v) : "l"(p)); return v; }\n"""
    kernels = (planted.kernel_text(item.name, body, False) for item, (*_, body) in EXCUSED.items())
    return nbgpu.compile(head + "".join(kernels), options=["-w"])


@functools.cache
def excused_on_blackwell():
    head = "#include <nbgpu/tcgen05.cuh>\nnamespace tcgen05 = gpu::tcgen05;\n"
    head += planted.kernel_text("correct", TENSOR_MEMORY.format_map(CORRECT), False)
    kernels = (planted.kernel_text(item.name, body, False) for item, (*_, body) in EXCUSED_ON_BLACKWELL.items())
    return nbgpu.compile(head + "".join(kernels), options=["-w"])


@pytest.mark.parametrize("exemption", Exemption, ids=lambda item: item.name)
def test_each_exemption_excuses_its_idiom_unless_the_launch_is_strict(exemption):
    blocks, threads, _ = (EXCUSED | EXCUSED_ON_BLACKWELL)[exemption]
    nbgpu.set_device("sim" if exemption in EXCUSED else "sim:B200")
    module = excused() if exemption in EXCUSED else excused_on_blackwell()
    launch = functools.partial(module[exemption.name], grid_dim=blocks, block_dim=threads)
    launch(y := np.zeros(256, np.int32))
    assert exemption in EXCUSED or y[:64].tolist() == list(range(64))
    with pytest.raises((nbgpu.DataRace, nbgpu.BadSync, nbgpu.OutOfBounds)):
        launch(np.zeros(256, np.int32), check="strict")


def test_the_kernel_for_blackwell_needs_no_exemption_as_it_stands():
    nbgpu.set_device("sim:B200")
    excused_on_blackwell().correct(y := np.zeros(64, np.int32), grid_dim=1, block_dim=64, check="strict")
    assert y.tolist() == list(range(64))


def test_a_refill_with_no_proxy_fence_gets_a_warning_whose_cure_works():
    head = "#include <nbgpu/tma.cuh>\n"
    cases = {"bad": "__syncthreads();", "good": "gpu::fence_async_shared(); __syncthreads();"}
    module = nbgpu.compile(
        head + "".join(planted.kernel_text(name, REFILL.format(end), False) for name, end in cases.items()),
        options=["-w"],
    )
    module.good(np.arange(256, dtype=np.int32), grid_dim=1, block_dim=64, check="strict")
    with pytest.warns(nbgpu.KernelWarning, match="fence_async_shared"):
        module.bad(y := np.arange(256, dtype=np.int32), grid_dim=1, block_dim=64)
    np.testing.assert_array_equal(y[128:192], 2 * np.arange(64) + 64)


def test_a_strict_launch_needs_a_fence_that_reaches_the_writer():
    body = """volatile int* w = y; if (!b) {{ if (!t) y[1] = 5, __threadfence(), w[0] = 1; }}
        if (b == {} && t == 32) {{ while (!w[0]) {{}} __threadfence_block(); y[2] = y[1]; }}"""
    compiled(body.format(0))(np.zeros(4, np.int32), grid_dim=2, block_dim=64, check="strict")
    with pytest.raises(nbgpu.DataRace):
        compiled(body.format(1))(np.zeros(4, np.int32), grid_dim=2, block_dim=64, check="strict")


def test_a_strict_launch_ignores_comments_and_passes_what_the_memory_model_allows():
    with pytest.raises(nbgpu.DataRace):
        compiled("y[0] = t; // race: ok")(X.copy(), grid_dim=1, block_dim=64, check="strict")
    locked = "while (atomicCAS(y, 0, 1)) {} __threadfence(); y[1] += 1; __threadfence(); atomicExch(y, 0);"
    compiled(locked)(y := np.zeros(2, np.int32), grid_dim=3, block_dim=40, check="strict")
    assert y[1] == 120


def test_the_manual_lists_the_exemptions():
    assert exemptions.HEAD in exemptions.page_text() == exemptions.PAGE.read_text(encoding="utf-8")


RESTRICTED = """
__device__ void reverse(int* {} tile, int* __restrict__ y) {{
  tile[threadIdx.x] = y[threadIdx.x];
  __syncthreads();
  y[threadIdx.x] = tile[63 - threadIdx.x];
}}
__global__ void passed(int* __restrict__ y) {{ __shared__ int s[128]; reverse(s + 64, y); }}
__global__ void declared(int* __restrict__ y) {{
  extern __shared__ char bytes[];
  int* {} tile = reinterpret_cast<int*>(&bytes[0]);
  tile[threadIdx.x] = y[threadIdx.x]; __syncthreads(); y[threadIdx.x] = tile[63 - threadIdx.x];
}}"""


@pytest.mark.parametrize(("name", "line"), [("passed", 2), ("declared", 10)])
def test_a_restricted_pointer_to_shared_memory_gets_one_warning(name, line):
    launch = {"grid_dim": 1, "block_dim": 64, "shared_mem_bytes": 256}
    nbgpu.compile(RESTRICTED.format("", ""))[name](X.copy(), **launch)
    kernel = nbgpu.compile(RESTRICTED.format("__restrict__", "const __restrict"))[name]
    with pytest.warns(nbgpu.KernelWarning, match="through `tile`") as shown:
        for _ in range(2):
            kernel(X.copy(), **launch)
    assert [warning.message.line for warning in shown] == [line]
    with pytest.raises(nbgpu.KernelWarning):
        kernel(X.copy(), **launch, check="strict")
