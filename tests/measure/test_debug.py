import functools

import ml_dtypes
import numpy as np
import pytest

import nbgpu
from nbgpu.compiler import nvrtc
from tests.lines import line_with

SOURCE = r"""
#include <cuda_bf16.h>
#include <cuda_fp16.h>
struct Pair { float2 point; __nv_bfloat16 weight; int counts[2]; };
__device__ int tickets;
__constant__ float gain = 2;

__global__ void rows(const float* x, float* y, int width) {
  int row = blockIdx.x * blockDim.x + threadIdx.x;
  float unset;
  float sum = 0;
  for (int k = 0; k < width + threadIdx.x % 2; k++) sum += x[row * 8 + k];
  Pair pair = {{sum, 1},
               3};
  float& result = y[row];
  result = gain * pair.point.x;
  if (row % 4 == 0) result += 1;
  printf("row %d\n", row);
}

__global__ void doubling(float* y) {
  __shared__ float tile[2][40];
  tile[0][threadIdx.x % 40] = 0;  // race: ok
  __syncthreads();
  if (threadIdx.x < 40) tile[1][threadIdx.x] = y[threadIdx.x];
  if (threadIdx.x < 40) tile[1][threadIdx.x] *= 2;
  __syncthreads();
  y[threadIdx.x] = tile[1][threadIdx.x % 40];
}

__global__ void queue(int* order) {
  int ticket = atomicAdd(&tickets, 1);
  order[ticket] = blockIdx.x;
}

__global__ void specials(const float* x, float* y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  float peak = -INFINITY, v = x[i];
  float root = sqrtf(fabsf(v)) + powf(fabsf(v), 0.5f) + logf(fabsf(v) + 1) + fmaxf(peak, 0);
  half narrow = __float2half(v);
  float weight = expf(v / 1000);
  y[i] = weight / weight + root + float(narrow);
}

struct Node { const Node* next; int value; };
__global__ void walk(const Node* node, int* y) {
  for (; node; node = node->next) {
    int value = node->value;
    *y += value;
  }
}

struct Box { short items[4]; };
__global__ void carve(int* y) {
  extern __shared__ char raw[];
  int* first = reinterpret_cast<int*>(raw);
  auto second = reinterpret_cast<float(*)[2]>(first + 4);
  Box* box = reinterpret_cast<Box*>(second + 3);
  Box& alias = *box;
  int i = threadIdx.x, *own = first + i;
  *own = i + 10;
  second[i / 2][i % 2] = i + 0.5f;
  alias.items[i] = -i;
  y[i] = first[i];
}

constexpr int limit = 2;
__global__ void careless(const float* x, float* y, int count) {
  float item = x[threadIdx.x];
  if (threadIdx.x < count) y[threadIdx.x] = item * limit;
}

__global__ void sample(cudaTextureObject_t texture, float* y) {
  *y = tex1D<float>(texture, 2);
}

__global__ void turn(gpu::Tensor<const float, 2> x, gpu::Tensor<float, 2> y) {
  y(threadIdx.x, threadIdx.y) = x(threadIdx.y, threadIdx.x);
}
"""
PRODUCTS = r"""
#include <cuda_fp16.h>
#include <mma.h>
#include <nbgpu/memory.cuh>
#include <nbgpu/wgmma.cuh>
using namespace nvcuda;
__global__ void product(const half* left, const half* right, float* y) {
  wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> a;
  wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::row_major> b;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums[2];
  wmma::fill_fragment(sums[1], 0);
  wmma::load_matrix_sync(a, left, 16);
  wmma::load_matrix_sync(b, right, 16);
  wmma::mma_sync(sums[1], a, b, sums[1]);
  wmma::store_matrix_sync(y, sums[1], 16, wmma::mem_row_major);
}

__global__ void gram(const half* x, float* y) {
  __shared__ gpu::SharedTile<half, 64, 16, 32> tile;
  gpu::async_copy<8>(&tile(threadIdx.x / 2, threadIdx.x % 2 * 8), x + threadIdx.x * 8);
  gpu::async_copy_wait_all();
  gpu::fence_async_shared();
  __syncthreads();
  gpu::wgmma::Accumulator<float, 8> sums = {};
  gpu::wgmma::fence(sums);
  gpu::wgmma::multiply(sums, gpu::wgmma::describe<gpu::Major::k>(tile), gpu::wgmma::describe<gpu::Major::k>(tile));
  gpu::wgmma::commit();
  gpu::wgmma::wait<0>(sums);
  y[threadIdx.x] = sums[0];
}
"""
UNUSUAL = r"""
namespace {
constexpr int twice(int a, int) { int b = a * 2; return b; }
struct Sum {
  float sum;
  __device__ Sum(float start) : sum{start} {}
  __device__ void add(float more) { sum += more; }
};
__global__ void unusual(float* __restrict__ y, const int n) {
  static __shared__ int flag;
  extern __shared__ float spare[];
  int items[twice(2, 0)] = {1, 2, 3, 4}, total = 0;
  for (int item : items) {
    total += item;
  }
  Sum sum(3);
  sum.add(total);
  auto [low, high] = make_int2(n, 2);
  bool is_dead = total > 3 && n > 0;
  if (int both = total + low; both > 3) { flag = both; }
  total = twice(total,
                low + high);
  again: total--;
  if (total > 17) goto again;
  y[0] = total + flag + sum.sum;
}
}
"""
X = np.arange(80 * 8, dtype=np.float32).reshape(80, 8)


@functools.cache
def compiled(source=SOURCE):
    with pytest.warns(nbgpu.CompileWarning) if source is SOURCE else np.errstate():
        return nbgpu.compile(source)


def line_of(text, source=SOURCE):
    return line_with(source, text)


@pytest.fixture(scope="module")
def rows():
    return nbgpu.debug(compiled().rows, X, np.zeros(80, np.float32), 3, grid_dim=2, block_dim=40, block=1)


def test_a_loop_on_one_line_has_a_pass_for_each_time_round(rows):
    own, line = X[40:], line_of("for (int k")
    np.testing.assert_array_equal(rows.value("sum", line, 1), own[:, :2].sum(axis=1))
    assert rows.value("k", line, visit=2).tolist() == [2] * 40
    assert rows.visits(line).tolist() == [4, 5] * 20  # The last only tests the condition.
    assert rows.value("sum", line, 4).mask.tolist() == [True, False] * 20
    np.testing.assert_array_equal(rows.value("sum", line, -1), own[:, :3].sum(axis=1) + own[:, 3] * (np.arange(40) % 2))
    assert rows.value("sum", line, 99).count() == 0 and rows.value("sum", line, 99).dtype == np.float32


def test_values_have_their_own_types(rows):
    pair = rows.value("pair", line_of("3};"))  # Any line of a statement will do.
    assert pair["point"]["y"].tolist() == [1] * 40 and pair["counts"].shape == (40, 2)
    weights = rows.value("pair.weight", "float& result")
    assert weights.dtype == ml_dtypes.bfloat16 and (weights.data == 3).all()
    assert rows.value("unset", "float sum").mask.all()
    np.testing.assert_array_equal(rows.value("result", "result = gain"), 2 * pair["point"]["x"])


def test_it_changes_and_prints_nothing_and_keeps_its_own_copies(device, capsys):
    x, y = device.to_device(X), device.to_device(np.full(80, 7, np.float32))
    trace = nbgpu.debug(compiled().rows, x, y, 1, grid_dim=2, block_dim=40)
    device.enqueue_memset(x, 0)
    assert trace.value("sum", "for (int k")[:3].tolist() == [0, 8, 16]
    assert [write.value for write in trace.writes("y", 44)] == [704, 705] and trace.fault is None
    assert (y.to_numpy() == 7).all() and capsys.readouterr().out == ""


def test_writes_come_from_any_block_oldest_first(rows):
    writes = rows.writes("y", 4)
    expected = [(line_of("result = gain"), 2 * X[4, :3].sum()), (line_of("result += 1"), 2 * X[4, :3].sum() + 1)]
    assert [(write.line, write.value) for write in writes] == expected
    assert {(write.block, write.thread) for write in writes} == {((0, 0, 0), (4, 0, 0))}
    assert "y[4] has 2 writes" in repr(writes) and "result += 1" in repr(writes)
    assert rows.writes("x", (3, 5)) == []


def test_a_shared_array_is_as_the_line_left_it_though_other_warps_could_go_on():
    y = np.arange(64, dtype=np.float32)
    trace = nbgpu.debug(compiled().doubling, y, grid_dim=1, block_dim=64)
    assert trace.value("tile", "tile[0][threadIdx").mask.tolist() == [[False] * 40, [True] * 40]
    np.testing.assert_array_equal(trace.value("tile", line_of("= y[threadIdx.x]"))[1], y[:40])
    np.testing.assert_array_equal(trace.value("tile", line_of("*= 2"))[1], 2 * y[:40])
    assert [(write.thread[0], write.value) for write in trace.writes("tile", (1, 35))] == [(35, 35), (35, 70)]


def test_a_block_that_hears_from_others_runs_among_them():
    trace = nbgpu.debug(compiled().queue, np.zeros(12, np.int32), grid_dim=(2, 2), block_dim=3, block=(0, 1))
    assert trace.value("ticket", "int ticket").tolist() == [6, 7, 8]
    assert [write.value for write in trace.writes("tickets")] == list(range(1, 13))
    assert trace.at(block=(1, 1)).value("ticket", "int ticket").tolist() == [9, 10, 11]
    assert compiled().variable("tickets").to_numpy() == 0


@pytest.mark.parametrize(
    ("value", "infinity", "nan"),
    [(1, None, None), (np.nan, None, None), (np.inf, None, "y[i] = weight"), (7e4, "half narrow", None)],
)
def test_the_first_nan_and_infinity_are_made_and_not_passed_on(value, infinity, nan):
    x = np.linspace(-9, 9, 96, dtype=np.float32)
    x[[70, 90]] = value
    trace = nbgpu.debug(compiled().specials, x, np.zeros_like(x), grid_dim=3, block_dim=32)
    for found, text in [(trace.first_infinity, infinity), (trace.first_nan, nan)]:
        assert (found and (found.line, found.block, found.thread)) == (text and (line_of(text), (2, 0, 0), (6, 0, 0)))


def test_pointers_in_buffers_lead_to_copies_too(simulator):
    node = np.dtype([("next", np.uint64), ("value", np.int32)], align=True)
    last = simulator.to_device(np.array([(0, 5)], node))
    trace = nbgpu.debug(
        compiled().walk, np.array([(last.address, 4)], node), np.zeros(1, np.int32), grid_dim=1, block_dim=1
    )
    simulator.enqueue_copy(last, np.zeros(1, node))
    assert [write.value for write in trace.writes("y", 0)] == [4, 9]


def test_a_bad_access_that_the_optimizer_removes_is_the_traces_fault():
    launch = X[0, :3], np.zeros(3, np.float32), 3
    compiled().careless.simulate(*launch, grid_dim=1, block_dim=4)
    trace = nbgpu.debug(compiled().careless, *launch, grid_dim=1, block_dim=4)
    assert str(trace.value("item", "float item")) == "[0.0 1.0 2.0  --]" and trace.value("limit", "float item") == 2
    assert isinstance(trace.fault, nbgpu.OutOfBounds) and "optimizer hides" in str(trace.fault)


def test_unusual_declarations_keep_their_variables():
    trace = nbgpu.debug(
        nbgpu.compile(UNUSUAL, options=["-w"]).unusual, np.zeros(1, np.float32), 5, grid_dim=1, block_dim=1
    )
    expected = [
        ("item", "total += item", 2, 3),
        ("this->sum", "sum += more", 0, 13),
        ("high", "auto [low, high]", 0, 2),
        ("is_dead", "bool is_dead", 0, True),
        ("both", "if (int both", 0, 15),
        ("flag", "if (int both", 0, 15),
        ("total", "total = twice", 0, 20),
        ("total", "again:", -1, 17),
    ]
    assert [np.ravel(trace.value(*question)).item() for *question, _ in expected] == [item[-1] for item in expected]
    assert trace.visits("total = twice").tolist() == [1]


def test_an_asynchronous_copy_or_product_is_blamed_on_its_own_line():
    x = np.ones((64, 16), np.float16)
    x[40, 3], x[2, 3] = np.inf, 0
    trace = nbgpu.debug(compiled(PRODUCTS).gram, x, np.zeros(128, np.float32), grid_dim=1, block_dim=128)
    assert trace.value("tile", "async_copy<8>").count() == 0 and (trace.value("tile", "__syncthreads") == x).all()
    (write,) = trace.writes("tile", (40, 3))
    assert (write.line, write.thread, write.value) == (line_of("async_copy<8>", PRODUCTS), (80, 0, 0), np.inf)
    # Row 40 is in the third warp, and column 2 in the second lane of that row's four.
    assert (trace.first_nan.line, trace.first_nan.thread) == (line_of("wgmma::multiply", PRODUCTS), (65, 0, 0))


def test_text_finds_a_line_of_the_users_header(tmp_path):
    (tmp_path / "odd.cuh").write_text(
        "__device__ int odd(int n) {\n  int copy = n;\n  copy += n + 1;\n  return copy;\n}"
    )
    source = '#include "odd.cuh"\n__global__ void odds(int* y) {\n  y[threadIdx.x] = odd(threadIdx.x);\n}'
    trace = nbgpu.debug(
        nbgpu.compile(source, include_dirs=[tmp_path]).odds, np.zeros(3, np.int32), grid_dim=1, block_dim=3
    )
    assert trace.value("copy", "int copy").tolist() == [0, 1, 2]
    assert trace.value("copy", "copy +=").tolist() == [1, 3, 5]


def test_pointers_show_the_pieces_of_shared_memory_in_their_own_types():
    trace = nbgpu.debug(compiled().carve, np.zeros(4, np.int32), grid_dim=1, block_dim=4, shared_mem_bytes=48)
    assert trace.value("first[]", "y[i] = first").tolist() == [10, 11, 12, 13]
    assert trace.value("second[]", "y[i] = first").tolist() == [[0.5, 1.5], [2.5, 3.5], [None, None]]
    assert trace.value("box->items", "y[i] = first").tolist() == [0, -1, -2, -3]
    for name, index, value in [
        ("first", 2, 12),
        ("second", (1, 0), 2.5),
        ("box->items", 2, -2),
        ("alias.items", 2, -2),
    ]:
        assert [(write.thread, write.value) for write in trace.writes(name, index)] == [((2, 0, 0), value)]
    with pytest.raises(nbgpu.ArgumentError, match="only if all threads have the same"):
        trace.value("own[]", "y[i] = first")
    assert "float32, in shared memory" in nbgpu.views.debugger(trace.at("y[i] = first"), show="second[]")._static()


def test_a_librarys_wrappers_and_repeated_members_are_readable():
    source = """template <int N> struct Leaf { int __value_; };
    struct Both : Leaf<0>, Leaf<1> {};
    struct List { Both __items_[2]; };
    __global__ void wrapped(int* y) {
      List list = {{{{1}, {2}}, {{3}, {4}}}};
      *y = 0;
    }"""
    trace = nbgpu.debug(nbgpu.compile(source, options=["-w"]).wrapped, np.zeros(1, np.int32), grid_dim=1, block_dim=1)
    assert trace.value("list.value1", "*y = 0").tolist() == [[2, 4]]
    assert "list.value0[1]" in nbgpu.views.debugger(trace.at("*y = 0"))._static()


def test_it_reads_textures():
    trace = nbgpu.debug(compiled().sample, nbgpu.Texture(X[1]), np.zeros(1, np.float32), grid_dim=1, block_dim=1)
    assert trace.writes("y")[0].value == X[1, 2]


def test_a_tensors_elements_go_by_its_own_indices():
    y = np.zeros((4, 6), np.float32)[::-1, ::2]
    trace = nbgpu.debug(compiled().turn, X[:3, :4], y, grid_dim=1, block_dim=(4, 3))
    assert [(write.thread, write.value) for write in trace.writes("y", (3, 1))] == [((3, 1, 0), X[1, 3])]
    assert trace.value("y.shape", "y(threadIdx")[0].tolist() == [4, 3]


def test_a_fragment_is_its_matrix_and_a_product_can_make_a_nan():
    left, right = np.random.default_rng(0).integers(-3, 4, (2, 16, 16)).astype(np.float16)
    launch = functools.partial(nbgpu.debug, compiled(PRODUCTS).product, left, right, np.zeros(256, np.float32))
    trace = launch(grid_dim=1, block_dim=32)
    for name, expected in [("a", left), ("b", right)]:
        np.testing.assert_array_equal(trace.value(name, "mma_sync"), [expected])
    sums = trace.value("sums", "mma_sync")
    assert sums[0, 0].mask.all() and (sums[0, 1] == left @ right).all() and trace.first_nan is None
    left[9, 2], right[2, 5] = np.inf, 0
    assert launch(grid_dim=1, block_dim=32).first_nan.line == line_of("mma_sync", PRODUCTS)
    left[9, 2] = np.nan
    assert launch(grid_dim=1, block_dim=32).first_nan is None


def test_a_trace_takes_one_compilation_whatever_the_declarations(monkeypatch):
    kernel = nbgpu.compile("""template <typename T, int N> __global__ void odd(gpu::Tensor<const T, N> x, T* y) {
      static __shared__ float tile[2][32], last;
      struct Local { int p; } local{1};
      const unsigned t = threadIdx.x, *none = nullptr, next = t + 1;
      auto scale = [&](float by) -> float { bool is_large = by > 1; return by * x(t); };
      switch (t % 2) { case 0: int dropped; dropped = 4; break; }
      tile[1][t] = scale(2), last = 0;
      y[t] = tile[1][t ^ 1] + last;
    }""", options=["-w"]).odd[np.float32, 1]  # fmt: skip
    x, attempt, texts = np.arange(32, dtype=np.float32), nvrtc.attempt, set()
    kernel.entry().parameters  # noqa: B018  (A launch with a tensor needs them too.)
    monkeypatch.setattr(
        nvrtc, "attempt", lambda unit, *rest: texts.add((str(unit.texts), rest[0])) or attempt(unit, *rest)
    )
    trace = nbgpu.debug(kernel, x, x.copy(), grid_dim=1, block_dim=32)
    assert (trace.value("tile", 7)[1] == 2 * x).all() and (trace.value("next", 7) == x + 1).all()
    assert trace.value("is_large", 5).all() and len(texts) == 1


def test_tensor_memory_has_a_row_for_each_lane():
    nbgpu.set_device("sim:B200")
    source = """#include <nbgpu/tcgen05.cuh>
    __global__ void park(const float* x) {
      __shared__ gpu::tcgen05::Allocation<32> memory;
      if (gpu::warp_id() == 0) gpu::tcgen05::allocate(memory);
      gpu::tcgen05::barrier();
      gpu::tcgen05::store(memory.address.for_warp() + 4, gpu::load<2>(x + 2 * threadIdx.x));
      gpu::tcgen05::wait_store();
      gpu::tcgen05::barrier();
      if (gpu::warp_id() == 0) gpu::tcgen05::free(memory);
    }"""
    x = np.arange(256, dtype=np.float32).reshape(128, 2)
    trace = nbgpu.debug(nbgpu.compile(source).park, x, grid_dim=1, block_dim=128)
    cells = trace.value("tensor_memory", 8)
    assert cells.shape == (128, 32) and cells.count() == x.size and (cells[:, 4:6] == x).all()
    assert "a row for each lane" in nbgpu.views.debugger(trace.at(8), show="tensor_memory")._repr_html_()


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda trace: trace.value("summ", 11), "Did you mean `sum`.*\n.*x, y, width, row, unset, sum, gain\\."),
        (lambda trace: trace.value("k", 11), "in scope on lines 12"),
        (lambda trace: trace.value("sum", 3), "The lines with code are: 8, 9, 11-13, 15-19"),
        (lambda trace: trace.value("sum", "row"), "more than one line"),
        (lambda trace: trace.value("sum", "flot summ"), "closest are:\n.*float sum"),
        (lambda trace: trace.value("sum", 11.5), "a line is a number"),
        (lambda trace: trace.value("sum", 11, "last"), "visit must be a whole number"),
        (lambda trace: trace.value("pair.size", 13), "members are: point, weight, counts"),
        (lambda trace: trace.writes("z", 0), "arrays are: gain, x, y"),
        (lambda trace: trace.writes("x", (80, 0)), r"its shape is \(80, 8\)"),
        (lambda trace: trace.at(block=2), "no block 2"),
    ],
)
def test_a_wrong_name_or_line_gets_the_right_ones(rows, ask, message):
    with pytest.raises(nbgpu.ArgumentError, match=message):
        ask(rows)
