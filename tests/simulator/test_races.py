import contextlib
import itertools
import random

import numpy as np
import pytest

import nbgpu

# Runs a script: in each step a thread may read or write a cell. Then all may meet, or one may signal another.
PLAYER = """#include <nbgpu/mbarrier.cuh>
#define TOUCH(cell) \\
  if (action / 16 == 1) sum += cell; \\
  if (action / 16 == 2) cell = 1 + step * count + i; \\
  if (action / 16 == 3) atomicAdd(&cell, 1 << 20);
__global__ void play(const int* actions, const unsigned* masks, const int* meetings, const int2* signals, int steps,
                     int* cells, int* flags, int* out) {
  __shared__ int tile[8];
  __shared__ gpu::Mbarrier barriers[8];
  int i = blockIdx.x * blockDim.x + threadIdx.x, count = gridDim.x * blockDim.x, sum = 0, seen = 0;
  if (threadIdx.x < 8) tile[threadIdx.x] = 0, %s;
  __syncthreads();
  for (int step = 0; step < steps; step++) {
    int action = actions[step * count + i];
    if (action %% 16 < 8) { TOUCH(cells[action %% 8]) } else { TOUCH(tile[action %% 8]) }
    if (meetings[step] == 1) __syncthreads();
    if (meetings[step] == 2) __syncwarp(masks[step * count + i]);
    volatile int* flag = flags + step;
    if (i == signals[step].x) { %s }
    if (i == signals[step].y) { %s }
  }
  out[i] = sum;
}"""
STORE = 'asm volatile("st.%s.gpu.b32 [%%0], 1;" :: "l"(flag) : "memory");'
AWAIT = 'do asm volatile("ld.%s.gpu.b32 %%0, [%%1];" : "=r"(seen) : "l"(flag) : "memory"); while (!seen);'
NOWHERE, BLOCK, GRID = range(3)
# How far each orders memory, and the code that sets it up, sends and receives.
SIGNALS = {
    "none": (NOWHERE, "0", "", ""),
    "flags alone": (NOWHERE, "0", "*flag = 1;", "while (!*flag) {}"),
    "relaxed": (NOWHERE, "0", STORE % "relaxed", AWAIT % "relaxed"),
    "fences": (GRID, "0", "__threadfence(); *flag = 1;", "while (!*flag) {} __threadfence();"),
    "block fences": (BLOCK, "0", "__threadfence_block(); *flag = 1;", "while (!*flag) {} __threadfence_block();"),
    "release": (GRID, "0", STORE % "release", AWAIT % "acquire"),
    "mbarriers": (BLOCK, "barriers[threadIdx.x].init(1)", "barriers[step].arrive();", "barriers[step].wait(0);"),
}
BLOCKS, THREADS, STEPS, SEEDS = 2, 64, 6, 200
READ, WRITE, ATOMIC = 1, 2, 3


def script(seed, kind):
    generator = random.Random(seed)
    actions, masks = np.zeros((STEPS, BLOCKS * THREADS), np.int32), np.zeros((STEPS, BLOCKS * THREADS), np.uint32)
    meetings = np.array(generator.choices([0, 1, 2], [1, 2, 4] if kind == "none" else [6, 1, 2], k=STEPS), np.int32)
    cast = generator.sample(generator.choice([range(8), range(32), range(64), range(128)]), 4)
    cells, actors, signals = generator.sample(range(16), 2), [], np.full((STEPS, 2), -1, np.int32)
    for step in range(STEPS):
        actors.append(generator.sample(cast, generator.choice([1, 1, 2] if kind == "none" else [1] * 9 + [2])))
        for thread in actors[-1]:
            actions[step, thread] = 16 * generator.choice([READ, READ, WRITE, ATOMIC]) + generator.choice(cells)
        width = generator.choice([2, 4, 16, 32, 32])
        masks[step] = (1 << width) - 1 << np.arange(BLOCKS * THREADS) % 32 // width * width
    for step in range(STEPS - 1):
        sender, receiver = actors[step][0], actors[step + 1][0]
        if generator.random() < 0.85 and (kind != "mbarriers" or sender // THREADS == receiver // THREADS):
            signals[step] = sender, receiver
    return actions, masks, meetings, signals


def has_race(actions, masks, meetings, signals, reach):
    """The textbook method: a full vector clock for every thread, and every pair of accesses compared."""
    threads = np.arange(BLOCKS * THREADS)
    clocks, seen = np.eye(len(threads), dtype=int), []
    for step in range(STEPS):
        for thread in np.flatnonzero(actions[step]):
            kind, cell = divmod(actions[step, thread], 16)
            place = (cell, thread // THREADS if cell >= 8 else None)
            for other_place, other_kind, other, time in seen:
                if other_place == place and (kind != other_kind or kind == WRITE) and clocks[thread, other] < time:
                    return True
            seen.append((place, kind, thread, clocks[thread, thread]))
        party = [threads, threads // THREADS, (threads // 32 << 32) + masks[step]][meetings[step]]
        for members in (party == key for key in np.unique(party) if meetings[step]):
            clocks[members] = clocks[members].max(axis=0)
        sender, receiver = signals[step]
        if reach == GRID or (reach == BLOCK and sender // THREADS == receiver // THREADS):
            clocks[receiver] = np.maximum(clocks[receiver], clocks[sender])
        clocks[threads, threads] += 1
    return False


@pytest.mark.parametrize("kind", SIGNALS)
def test_the_checker_agrees_with_vector_clocks_and_words_it_one_way(simulator, optimize, kind):
    reach, *code = SIGNALS[kind]
    kernel, verdicts = nbgpu.compile(PLAYER % tuple(code), options=["-w"]).play, []
    for seed in range(SEEDS):
        plot, reports = script(seed, kind), set()
        for is_optimized in (False, True):
            optimize(is_optimized)
            try:
                memory = (np.zeros(size, np.int32) for size in (8, STEPS, BLOCKS * THREADS))
                kernel(*plot, STEPS, *memory, grid_dim=BLOCKS, block_dim=THREADS)
                reports.add("")
            except nbgpu.DataRace as race:
                reports.add(str(race))
        verdicts.append(has_race(*plot, reach))
        assert [bool(report) for report in reports] == verdicts[-1:], (seed, reports)
    assert 0.05 < np.mean(verdicts) < 0.95


SHIFT = """__global__ void shift(short* values) {
  __shared__ short tile[2][64];
  tile[1][threadIdx.x] = values[threadIdx.x]; %s
  values[threadIdx.x] = tile[1][threadIdx.x / 32 * 32 ^ 32]; %s
}"""


def test_the_report_gives_both_accesses_and_the_cure(simulator):
    with pytest.raises(nbgpu.DataRace) as caught:
        nbgpu.compile(SHIFT % ("", "")).shift(np.ones(64, np.int16), grid_dim=1, block_dim=64)
    assert str(caught.value).splitlines() == [
        "shift has a race on tile[1][32]",
        "  thread (1, 0, 0) of block (0, 0, 0) reads it",
        "    source, line 4:   values[threadIdx.x] = tile[1][threadIdx.x / 32 * 32 ^ 32];",
        "  thread (32, 0, 0) of block (0, 0, 0) wrote it, and nothing orders the two",
        "    source, line 3:   tile[1][threadIdx.x] = values[threadIdx.x];",
        "  Put `__syncthreads()` after line 3, where every thread reaches it before line 4.",
        "  If the algorithm tolerates this race, end either line with `// race: ok`.",
    ]


@pytest.mark.parametrize("comments", [("// race: ok", ""), ("", "// Race: OK, since any value will do")])
def test_a_comment_on_either_line_excuses_that_race_alone(simulator, comments):
    kernel = nbgpu.compile(SHIFT % comments).shift
    kernel(np.ones(64, np.int16), grid_dim=1, block_dim=64)
    with pytest.raises(nbgpu.OutOfBounds):
        kernel(np.ones(63, np.int16), grid_dim=1, block_dim=64)


@pytest.mark.parametrize(
    ("body", "races"),
    [
        ("((char*)x)[t] = t;", False),
        ("((char*)x)[t] = t; out[t] = x[t / 4];", True),
        ("x[t] = t; __syncthreads(); ((char*)x)[255 - t] = 1; out[t] = ((short*)x)[t];", False),
        ("((int4*)x)[t % 16] = make_int4(1, 2, 3, t % 16);", False),
        ("((int4*)x)[t % 16] = make_int4(1, 2, 3, t);", True),
        ("x[t] = 0; out[t] = x[63 - t];", True),  # The data cannot hide a missing barrier.
        ("x[0] = 1; out[t] = x[0]; if (t == 5) *(volatile int*)x = 2;", True),
        ("if (x[0] < t) atomicMax(x, t);", False),
        ("if (t % 9) x[0]++;", True),  # They all store the same value, but each has missed the others'.
        ("out[t] = x[0]; atomicAdd(x, 1);", True),
        ("if (atomicAdd(x, 1) == 63) out[t] = x[0];", False),
        ("atomicAdd(x, 1); if (t == 63) out[0] = x[0];", True),
        ("__shared__ int s; if (!t) s = 0; __syncthreads(); atomicAdd(&s, t); __syncthreads(); out[t] = s;", False),
        ("__shared__ int s; if (!t) s = 0; __syncthreads(); atomicAdd(&s, t); __syncwarp(); if (!t) *out = s;", True),
        ("__shared__ int s; if (!t) s = 0; __syncwarp(); if (t < 2 || t == 63) atomicAdd(&s, t);", True),
    ],
)
def test_fine_points(simulator, body, races):
    kernel = nbgpu.compile(f"__global__ void k(int* x, int* out) {{ int t = threadIdx.x; {body} }}").k
    try:
        kernel(np.zeros(64, np.int32), np.zeros(64, np.int32), grid_dim=1, block_dim=64)
    except nbgpu.DataRace:
        assert races
    else:
        assert not races


@pytest.mark.parametrize("is_optimized", [False, True])
@pytest.mark.parametrize(
    ("body", "races"),
    [
        ("out[64 * b + t] = x[0]; if (b == 9) x[1] = 1;", False),
        ("out[64 * b + t] = x[0]; __syncthreads(); if (b == 3 && !t) x[0] = 1;", True),
        ("atomicAdd_block(x + b, 1); out[64 * b + t] = atomicInc_block((unsigned*)x + 8 + b, 99);", False),
        ("atomicAdd_block(x + (b == 3 && t == 9 ? 2 : b), 1);", True),
        ("out[64 * b + t] = atomicAdd_block(x + (b == 3 && t == 9 ? 2 : b), 1);", True),
        ("if (b == 3 && t == 9) atomicAdd_block(x, 1); else atomicAdd(x, 1);", True),
        ("x[0] = 1; if (b == 3 && t == 9) x[0] = 2;", True),
        ("x[0] = b == 3 && t == 9 ? 2 : 1;", True),
        ("__shared__ int s[64]; int* p = x[1] ? x : s; p[t] = t; __syncthreads(); out[64 * b + t] = p[63 - t];", False),
        ("__shared__ int s[64]; int* p = x[1] ? x : s; p[t] = t; out[64 * b + t] = p[63 - t];", True),
    ],
)
def test_the_last_of_many_alike_is_checked_too(simulator, optimize, is_optimized, body, races):
    optimize(is_optimized)
    kernel = nbgpu.compile(f"__global__ void k(int* x, int* out) {{ int t = threadIdx.x, b = blockIdx.x; {body} }}").k
    with pytest.raises(nbgpu.DataRace) if races else contextlib.nullcontext():
        kernel(np.zeros(64, np.int32), np.zeros(256, np.int32), grid_dim=4, block_dim=64)


COUNTED = """__global__ void k(int* x, unsigned* count, unsigned* tickets, int* out) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, n = gridDim.x * blockDim.x;
  x[i] = i;
  if (i != out[n]) __threadfence();
  unsigned ticket = atomicAdd(count, 1);
  __syncthreads();
  for (int turn = blockDim.x - 1; turn >= 0; turn--) {  // The latest clocks are read first.
    if (turn == threadIdx.x && ticket > 0) out[i] = x[tickets[ticket / 2]];
    __syncwarp();
  }
}"""


@pytest.mark.parametrize("unfenced", [-1, 77, 200])
def test_a_ticket_orders_its_thread_after_every_fenced_one_before(simulator, unfenced):
    x, out, order = np.zeros(1024, np.int32), np.full(1025, unfenced, np.int32), np.arange(1024, dtype=np.uint32)
    with pytest.raises(nbgpu.DataRace) if unfenced >= 0 else contextlib.nullcontext():
        nbgpu.compile(COUNTED).k(x, np.zeros(1, np.uint32), order, out, grid_dim=16, block_dim=64)


@pytest.mark.parametrize("is_optimized", [False, True])
@pytest.mark.parametrize("touch", ["out[i] = *x", "atomicAdd(x, 1)"])
def test_any_one_of_many_may_be_the_one_that_is_not_ordered(simulator, optimize, is_optimized, touch):
    optimize(is_optimized)
    kernel = nbgpu.compile(f"""__global__ void k(int* x, int* count, int* out, int unfenced) {{
      int i = blockIdx.x * blockDim.x + threadIdx.x; {touch};
      if (i != unfenced) __threadfence();
      if (atomicAdd(count, 1) == 4095) *x = 1; }}""").k
    for unfenced in (-1, 0, 5, 1000, 4000):
        with pytest.raises(nbgpu.DataRace) if unfenced >= 0 else contextlib.nullcontext():
            kernel(*np.zeros((2, 1), np.int32), np.zeros(4096, np.int32), unfenced, grid_dim=16, block_dim=256)


def test_two_barriers_on_one_line_of_ptx_hide_no_race(simulator, optimize):
    optimize(True)
    source = r"""__global__ void k(int* y) { __shared__ int s[32]; int t = threadIdx.x; if (t < 32) s[t] = t;
      asm volatile("{ .reg .pred p; setp.lt.u32 p, %2, 32; @p bra A; bar.sync 0; st.shared.u32 [%1], %2; bra B;"
                   "A: bar.sync 0; ld.shared.u32 %0, [%1]; B: }"
                   : "+r"(y[t]) : "r"(int(__cvta_generic_to_shared(s + t % 32))), "r"(t) : "memory"); }"""
    with pytest.raises(nbgpu.DataRace):
        nbgpu.compile(source).k(np.zeros(64, np.int32), grid_dim=1, block_dim=64)


BINS = """__global__ void k(int* bins, const int* seen, int** table, int* out) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i == 100) *out = %s;
  %s(&bins[i %% 4], 1);
}"""


@pytest.mark.parametrize("is_optimized", [False, True])
@pytest.mark.parametrize(
    ("read", "atomic", "is_alias", "races"),
    [
        ("seen[1]", "atomicAdd", False, False),
        ("seen[1]", "atomicAdd", True, True),
        ("table[0][1]", "atomicAdd", False, True),
        ("(i % 2 ? seen : table[0])[1]", "atomicAdd", False, True),
        ("seen[1]", "atomicAdd_block", False, True),
    ],
)
def test_an_array_of_atomics_is_checked_if_another_kind_of_access_may_reach_it(
    simulator, optimize, is_optimized, read, atomic, is_alias, races
):
    optimize(is_optimized)
    bins, other, out = (simulator.to_device(np.zeros(4, np.int32)) for _ in range(3))
    table = np.array([bins.address], np.uint64)
    with pytest.raises(nbgpu.DataRace) if races else contextlib.nullcontext():
        nbgpu.compile(BINS % (read, atomic)).k(bins, bins if is_alias else other, table, out, grid_dim=4, block_dim=64)


MEETING = """__global__ void k(int* x, int* out, unsigned* counts) {
  int t = threadIdx.x, b = blockIdx.x, i = 64 * b + t;
  volatile unsigned* flags = counts + 8;
  x[i] = i; %s __syncthreads();
  %s
  __syncthreads(); out[i] = x[255 - i];
}"""
RELAYS = {
    "the last to arrive tells the rest": "if (t == 0) { if (atomicInc(counts, 3) == 3) *flags = 1; while (!*flags); }",
    "one block collects the others' flags": """if (t == 0) flags[1 + b] = 1;
        if (b == 0) { while (t < 4 && !flags[1 + t]); __syncthreads(); if (t == 0) *flags = 1; }
        while (t == 0 && !*flags);""",
    "pairs count first": """if (t == 0 && atomicAdd(counts + b / 2, 1) == 1) atomicAdd(counts + 8, 1);
        while (t == 0 && *flags < 2);""",
}


@pytest.mark.parametrize("relay", RELAYS.values(), ids=RELAYS)
def test_only_the_writers_need_a_fence_and_not_one_who_passes_the_word_on(simulator, relay):
    def launch_with(fence):
        x, out = np.zeros((2, 256), np.int32)
        nbgpu.compile(MEETING % (fence, relay)).k(x, out, np.zeros(16, np.uint32), grid_dim=4, block_dim=64)
        return out

    np.testing.assert_array_equal(launch_with("__threadfence();"), np.arange(256)[::-1])
    for fence in ("", "__threadfence_block();", "if (b != 2) __threadfence();"):
        with pytest.raises(nbgpu.DataRace):
            launch_with(fence)


HASH_SET = """__global__ void k(unsigned long long* slots, unsigned long long* copies) {
  unsigned long long key = threadIdx.x %% 40 + 1;
  for (int slot = key * 24 %% 64;; slot = (slot + 1) %% 64) {
    auto found = slots[slot];
    if (found == key) break;
    if (found == 0 && ((found = atomicCAS(&slots[slot], 0, key)) == 0 || found == key)) break;
  }
  %s copies[threadIdx.x] = slots[threadIdx.x];
}"""


def test_a_hash_table_may_peek_but_is_read_only_after_a_barrier(simulator):
    slots, copies = np.zeros((2, 64), np.uint64)
    with pytest.raises(nbgpu.DataRace):
        nbgpu.compile(HASH_SET % "").k(slots, copies, grid_dim=1, block_dim=64)
    nbgpu.compile(HASH_SET % "__syncthreads();").k(slots, copies, grid_dim=1, block_dim=64)
    assert sorted(copies[copies != 0]) == list(range(1, 41))


WIDE_TILE = """#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
namespace cg = cooperative_groups;
__global__ void k(int* x) {
  auto tile = cg::tiled_partition<128>(cg::this_thread_block());
  int total = cg::reduce(tile, x[threadIdx.x], cg::plus<int>());
  x[threadIdx.x] = total + cg::inclusive_scan(tile, 1);
}"""


def test_collectives_of_a_tile_of_several_warps_may_follow_each_other(simulator):
    x = np.arange(256, dtype=np.int32).reshape(2, 128)
    expected = x.sum(axis=1, keepdims=True) + np.arange(1, 129)
    nbgpu.compile(WIDE_TILE).k(x, grid_dim=1, block_dim=256)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("is_optimized", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        "if (t < 32) { BARRIER; x[t] = s[t + 32]; } else { x[t] = 1; BARRIER; s[t] = 5; }",
        "BARRIER; x[t] = s[63 - t]; if (x[64]) BARRIER; s[t] = 5;",
        "BARRIER; x[t] = s[63 - t]; store(s + t);",
        '_Pragma("unroll 1") for (int k = 0; k < 2 + x[64]; k++) { s[t] += k; BARRIER; x[t] += s[63 - t]; }',
    ],
    ids=["other barrier", "skipped barrier", "call", "next round"],
)
def test_a_read_of_a_tile_races_with_any_write_before_the_next_barrier(simulator, optimize, is_optimized, body):
    """Warps may meet at different barriers, but get the blame if a race follows."""
    optimize(is_optimized)
    source = f"""#define BARRIER asm volatile("bar.sync 0;" ::: "memory")
    __noinline__ void store(int* place) {{ *place = 5; }}
    __global__ void k(int* x) {{
      __shared__ int s[64]; int t = threadIdx.x; s[t] = t; BARRIER; {body} BARRIER; x[t] += s[0];
    }}"""
    with pytest.raises((nbgpu.DataRace, nbgpu.BadSync), match=r"race on s\[|at different barriers"):
        nbgpu.compile(source).k(np.zeros(65, np.int32), grid_dim=1, block_dim=64)


@pytest.mark.parametrize("is_optimized", [False, True])
def test_reads_of_a_tile_use_none_of_the_room_for_many_readers(simulator, optimize, is_optimized):
    """Threads 0 and 95 flag that they have read `x[0]`. Thread 40 does not."""
    optimize(is_optimized)
    source = """__global__ void k(int* x, int* done, int* out, int passes) {
      __shared__ int s[1024];
      int t = threadIdx.x, sum = 0;
      _Pragma("unroll 1") for (int pass = 0; pass < passes; pass++) {
        for (int i = t; i < 1024; i += 128) s[i] = i;
        __syncthreads();
        _Pragma("unroll 1") for (int i = 0; i < 1024; i++) sum += s[i];
        __syncthreads();
      }
      if (t == 0 || t == 40 || t == 95) out[t] = x[0] + sum;
      if (t == 0 || t == 95) __threadfence(), atomicAdd(done, 1);
      if (t == 127) { while (atomicAdd(done, 0) < 2) {} __threadfence(); x[0] = 1; }
    }"""
    with pytest.raises(nbgpu.DataRace, match=r"thread \(40, 0, 0\)"):
        nbgpu.compile(source).k(*(np.zeros(128, np.int32) for _ in range(3)), 2, grid_dim=1, block_dim=128)


def raises_if(races):
    return pytest.raises(nbgpu.DataRace) if races else contextlib.nullcontext()


@pytest.mark.parametrize("is_optimized", [False, True])
def test_a_vector_races_with_a_store_to_any_byte_that_it_uses(simulator, optimize, is_optimized):
    """Each thread reads three words of its vector, and then may write it whole. The other warp stores one byte."""
    optimize(is_optimized)
    source = """__global__ void k(uint4* x, unsigned* out, int byte, bool is_first, bool writes) {
      int t = threadIdx.x;
      if (t == (is_first ? 0 : 64)) ((char*)(x + 40))[byte] = 1;
      uint4 v = x[t];
      out[t] = v.x + v.y + v.w;
      if (writes) x[t] = make_uint4(t, t, t, t);
    }"""
    kernel = nbgpu.compile(source).k
    for byte, is_first, writes in itertools.product(range(16), [False, True], [False, True]):
        with raises_if(writes or byte // 4 != 2):
            kernel(np.zeros(384, np.uint32), np.zeros(96, np.uint32), byte, is_first, writes, grid_dim=1, block_dim=96)


def test_a_whole_warp_releases_to_an_mbarrier_only_what_it_did_before(simulator):
    """The first warp arrives at `first`, but for the lanes from `split` on. Thread 64 waits there, and reads."""
    source = """#include <nbgpu/mbarrier.cuh>
    __global__ void k(int* x, int split, int late, int read) {
      __shared__ gpu::Mbarrier barriers[2];
      int t = threadIdx.x;
      if (t < 2) barriers[t].init(t ? 32 : split);
      __syncthreads();
      if (t < 64) x[t] = 1;
      if (t < 32) barriers[t >= split].arrive();
      if (t == late) x[t] = 2;
      if (t == 64) barriers[0].wait(0), x[64] = x[read];
    }"""
    kernel = nbgpu.compile(source).k
    for split, late, read in itertools.product([16, 32], [-1, 0, 31], [0, 15, 16, 31, 32]):
        with raises_if(read >= split or read == late):
            kernel(np.zeros(65, np.int32), split, late, read, grid_dim=1, block_dim=96)


def test_a_bulk_copy_races_with_the_one_store_of_many_that_is_not_ordered(simulator):
    source = """#include <nbgpu/tma.cuh>
    __global__ void k(int4* out, int late, int unfenced) {
      __shared__ int4 tile[96];
      int t = threadIdx.x;
      tile[t] = {t};
      gpu::fence_async_shared();
      __syncthreads();
      if (t == unfenced) tile[t] = {1};
      __syncthreads();
      if (t == late) tile[t] = {2};
      if (t == 64) gpu::tma::copy(out, tile, 96), gpu::tma::commit(), gpu::tma::wait_read<0>();
    }"""
    kernel = nbgpu.compile(source).k
    for late, unfenced in [(-1, -1), (0, -1), (37, -1), (95, -1), (-1, 0), (-1, 37), (-1, 95)]:
        with raises_if(max(late, unfenced) >= 0):
            kernel(np.zeros(384, np.int32), late, unfenced, grid_dim=1, block_dim=96)


@pytest.mark.parametrize("is_optimized", [False, True])
@pytest.mark.parametrize("neighbour", ["float other", "bool other", "short other"])
def test_a_shared_flag_races_only_with_itself(simulator, optimize, is_optimized, neighbour):
    optimize(is_optimized)
    source = f"""__global__ void k(float* x, int reader) {{
      __shared__ bool flag; __shared__ {neighbour};
      int t = threadIdx.x;
      if (t == 0) flag = x[0];
      if (t == 40) other = x[1];
      if (reader == 0) __syncthreads();
      if (t == reader) x[2] = flag;
      __syncthreads();
      if (t == 1) x[3] = other;
    }}"""
    kernel = nbgpu.compile(source, options=["-w"]).k
    for reader in (0, 40):
        with raises_if(reader != 0):
            kernel(np.ones(4, np.float32), reader, grid_dim=1, block_dim=64)


@pytest.mark.parametrize("is_optimized", [False, True])
def test_one_other_value_among_many_alike_is_a_race(simulator, optimize, is_optimized):
    optimize(is_optimized)
    source = "__global__ void k(int* found, int odd) { *found = 1 + (blockIdx.x * 64 + threadIdx.x == odd); }"
    kernel = nbgpu.compile(source).k
    for odd in (-1, 1, 2, 20, 31, 33, 127):
        with raises_if(odd >= 0):
            kernel(np.zeros(1, np.int32), odd, grid_dim=2, block_dim=64)
