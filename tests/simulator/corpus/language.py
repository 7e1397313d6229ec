"""Kernels whose threads work alone."""

import itertools
import math

import numpy as np

import nbgpu
from tests.simulator.corpus.case import case, equal, numbers, zeros


@case("""
__global__ void vector_add(const float* a, const float* b, float* c, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) c[i] = a[i] + b[i];
}""")
def vector_add(kernel):
    a, b, c = numbers(70_001, "f4"), numbers(70_001, "f4", seed=1), zeros(70_001, "f4")
    kernel(a, b, c, c.size, grid_dim=274, block_dim=256)
    equal(c, a + b)


@case("""
__global__ void grid_stride(double* x, size_t n) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
    x[i] = x[i] * x[i] + 1;
}""")
def grid_stride(kernel):
    x = numbers(5003, "f8")
    expected = x * x + 1
    kernel(x, x.size, grid_dim=3, block_dim=97)
    equal(x, expected)


@case("""
__global__ void blur(const unsigned char* image, unsigned char* blurred, int width, int height) {
  int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= width || y >= height) return;
  int sum = 0;
  for (int dy = -1; dy <= 1; dy++)
    for (int dx = -1; dx <= 1; dx++)
      sum += image[min(max(y + dy, 0), height - 1) * width + min(max(x + dx, 0), width - 1)];
  blurred[y * width + x] = sum / 9;
}""")
def blur(kernel):
    image, blurred = numbers((37, 50), "u1", high=256), zeros((37, 50), "u1")
    kernel(image, blurred, 50, 37, grid_dim=(4, 5), block_dim=(16, 8))
    equal(blurred, np.lib.stride_tricks.sliding_window_view(np.pad(image, 1, "edge"), (3, 3)).sum((2, 3)) // 9)


@case("""
__global__ void volume(int* out) {
  int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  int z = blockIdx.z * blockDim.z + threadIdx.z;
  out[(z * 6 + y) * 10 + x] = 10000 * z + 100 * y + x;
}""")
def volume(kernel):
    out = zeros((12, 6, 10))
    kernel(out, grid_dim=(2, 3, 4), block_dim=(5, 2, 3))
    equal(out, np.tensordot([10000, 100, 1], np.indices(out.shape), 1))


@case("""
__global__ void collatz(int* steps) {
  unsigned long long value = blockIdx.x * blockDim.x + threadIdx.x + 1;
  int count = 0;
  while (value != 1) {
    count++;
    if (value % 2 == 0) { value /= 2; continue; }
    value = 3 * value + 1;
    if (count > 100) break;
  }
  steps[blockIdx.x * blockDim.x + threadIdx.x] = count;
}""")
def collatz(kernel):
    def count(value):
        for steps in itertools.count():
            if value == 1 or (value % 2 and steps >= 100):
                return steps + (value != 1)
            value = 3 * value + 1 if value % 2 else value // 2
        return None

    steps = zeros(300)
    kernel(steps, grid_dim=3, block_dim=100)
    equal(steps, list(map(count, range(1, 301))))


@case("""
__global__ void sort_rows(int* rows) {
  int row[8];
  for (int i = 0; i < 8; i++) {
    int value = rows[threadIdx.x * 8 + i], j = i;
    #pragma unroll 1
    for (; j > 0 && row[j - 1] > value; j--) row[j] = row[j - 1];
    row[j] = value;
  }
  for (int i = 0; i < 8; i++) rows[threadIdx.x * 8 + i] = row[i];
}""")
def sort_rows(kernel):
    rows = numbers((50, 8), high=1000)
    expected = np.sort(rows)
    kernel(rows, grid_dim=1, block_dim=50)
    equal(rows, expected)


@case("""
__global__ void commonest_digit(const int* digits, int* out, int n) {
  int counts[10] = {}, firsts[10] = {};
  for (int i = n - 1; i >= 0; i--) {
    int digit = digits[threadIdx.x * n + i];
    counts[digit]++;
    firsts[digit] = i;
  }
  int best = 0;
  for (int digit = 1; digit < 10; digit++) if (counts[digit] > counts[best]) best = digit;
  out[threadIdx.x] = firsts[best];
}""")
def commonest_digit(kernel):
    digits, out = numbers((40, 25)), zeros(40)
    kernel(digits, out, 25, grid_dim=1, block_dim=40)
    equal(out, [list(row).index(np.bincount(row).argmax()) for row in digits])


@case("""
__constant__ int taps[5] = {1, -2, 3, -4, 5};
__global__ void convolve(const int* x, int* y, int radius) {
  int i = threadIdx.x, sum = 0;
  for (int k = 0; k <= 2 * radius; k++) sum += taps[k] * x[i + k];
  y[i] = sum;
}""")
def convolve(kernel):
    x, y = numbers(70), zeros(64)
    kernel(x, y, 2, grid_dim=1, block_dim=64)
    equal(y, np.correlate(x[:68], [1, -2, 3, -4, 5]))


@case("""
__global__ void wide_loads(const float* x, float* sums, int skip) {
  float4 four = reinterpret_cast<const float4*>(x + 4 * skip)[threadIdx.x];
  sums[threadIdx.x] = four.x + four.y + four.z + four.w;
}""")
def wide_loads(kernel):
    x, sums = numbers(132, "f4"), zeros(32, "f4")
    kernel(x, sums, 1, grid_dim=1, block_dim=32)
    equal(sums, x[4:].reshape(-1, 4).sum(1))


@case("""
__global__ void sparse_product(const int* starts, const int* columns, const float* values, const float* x, float* y) {
  int row = threadIdx.x;
  float sum = 0;
  for (int k = starts[row]; k < starts[row + 1]; k++)
    sum += values[k] * x[columns[k]];
  y[row] = sum;
}""")
def sparse_product(kernel):
    matrix, x, y = numbers((45, 30), "f4") * (numbers((45, 30), seed=1) > 6), numbers(30, "f4"), zeros(45, "f4")
    rows, columns = np.nonzero(matrix)
    starts = np.searchsorted(rows, np.arange(46)).astype("i4")
    kernel(starts, columns.astype("i4"), matrix[rows, columns], x, y, grid_dim=1, block_dim=45)
    equal(y, matrix @ x)


@case("""
__device__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
__global__ void recursion(int* out) { out[threadIdx.x] = fibonacci(threadIdx.x % 11); }""")
def recursion(kernel):
    out = zeros(44)
    kernel(out, grid_dim=1, block_dim=44)
    equal(out, [0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55] * 4)


@case("""
struct Shape { virtual int area() const = 0; };
struct Square : Shape { int side; Square(int side) : side(side) {} int area() const override { return side * side; } };
struct Strip : Shape { int length; Strip(int length) : length(length) {} int area() const override { return length; } };
int twice(int x) { return 2 * x; }
int negate(int x) { return -x; }
__device__ int (*table[])(int) = {twice, negate};
__noinline__ int area_of(const Shape& shape) { return shape.area(); }
__global__ void indirect_calls(int* out) {
  int i = threadIdx.x;
  Square square(i);
  Strip strip(i);
  out[i] = table[i % 2](area_of(i % 3 ? (const Shape&)square : strip));
}""")
def indirect_calls(kernel):
    out, i = zeros(40), np.arange(40)
    kernel(out, grid_dim=1, block_dim=40)
    equal(out, np.where(i % 2, -1, 2) * np.where(i % 3, i * i, i))


@case("""
__global__ void interpreter(const unsigned char* program, int length, int* out) {
  int value = threadIdx.x;
  for (int pc = 0; pc < length; pc++) switch ((program[pc] + threadIdx.x) % 9) {
    case 0: value += 7; break;
    case 1: value *= 3;
    case 2: value ^= 5; break;
    case 3: value /= 2; break;
    case 4: value %= 1000; break;
    case 5: value = abs(value - 50); break;
    case 6: value <<= 1; break;
    case 7: continue;
    default: value = __popc(value);
  }
  out[threadIdx.x] = value;
}""")
def interpreter(kernel):
    program, out, value = numbers(12, "u1"), zeros(64), np.arange(64)
    kernel(program, 12, out, grid_dim=1, block_dim=64)
    for code in program:
        steps = [value + 7, value * 3 ^ 5, value ^ 5, value // 2, value % 1000, abs(value - 50), value * 2, value]
        value = np.choose((code + np.arange(64)) % 9, [*steps, np.bitwise_count(value)])
    equal(out, value)


@case("""
struct Record { char kind; double weight; short count; };
__noinline__ Record make(int i) {
  Record record;
  record.kind = i; record.weight = i / 2.0; record.count = -i;
  return record;
}
__global__ void padded_structs(Record* out) {
  __shared__ Record staged[32];
  staged[threadIdx.x] = make(threadIdx.x);
  __syncthreads();
  out[threadIdx.x] = staged[31 - threadIdx.x];
}""")
def padded_structs(kernel):
    out = zeros(32, np.dtype([("kind", "i1"), ("weight", "f8"), ("count", "i2")], align=True))
    kernel(out, grid_dim=1, block_dim=32)
    assert out.tolist() == [(i, i / 2, -i) for i in range(31, -1, -1)]


@case("""
struct __align__(16) Tagged { char tag; int count; double weight; };
struct Narrow { short a, b; char c, d; };
__noinline__ Narrow gather(const short* from, const volatile char* more) {
  Narrow result;
  result.a = from[0]; result.b = from[2]; result.c = more[1]; result.d = more[3];
  return result;
}
__noinline__ int total(Narrow item) { return item.a + 10 * item.b + 100 * item.c + 1000 * item.d; }
__global__ void narrow_fields(const Tagged* tagged, const short* shorts, const char* chars, int* out) {
  __shared__ Tagged staged[4];
  int i = threadIdx.x;
  staged[i] = tagged[i];
  __syncthreads();
  out[i] = total(gather(shorts + i, chars + i)) + staged[3 - i].tag * staged[3 - i].count;
}""")
def narrow_fields(kernel):
    tagged = zeros(4, np.dtype([("tag", "i1"), ("count", "i4"), ("weight", "f8")], align=True))
    tagged["tag"], tagged["count"] = [1, 2, 3, 4], 10000
    values, out = np.arange(1, 8), zeros(4)
    kernel(tagged, values.astype(np.int16), values.astype(np.int8), out, grid_dim=1, block_dim=4)
    equal(out, values[:4] + 10 * values[2:6] + 100 * values[1:5] + 1000 * values[3:] + [40000, 30000, 20000, 10000])


@case("""
__global__ void carry_chain(const unsigned* const* terms, unsigned* sum) {
  const unsigned *a = terms[0], *b = terms[1];
  unsigned word;
  asm volatile("add.cc.u32 %0, %1, %2;" : "=r"(word) : "r"(a[0]), "r"(b[0]) : "memory");
  sum[0] = word;
#pragma unroll
  for (int i = 1; i < 4; i++) {
    asm volatile("addc.cc.u32 %0, %1, %2;" : "=r"(word) : "r"(a[i]), "r"(b[i]) : "memory");
    sum[i] = word;
  }
}""")
def carry_chain(kernel):
    terms, total = (2**127 - 1, 2**64 + 5), zeros(4, np.uint32)
    words = [nbgpu.context().to_device(np.frombuffer(term.to_bytes(16, "little"), np.uint32)) for term in terms]
    kernel(np.array([item.address for item in words], np.uint64), total, grid_dim=1, block_dim=1)
    assert int.from_bytes(total.tobytes(), "little") == sum(terms)


@case("""
__global__ void pointer_table(const int* const* rows, int* sums, int n) {
  const int* row = rows[threadIdx.x % 3];
  int sum = 0;
  for (int i = 0; i < n; i++) sum += row[i];
  sums[threadIdx.x] = sum;
}""")
def pointer_table(kernel):
    values, sums = numbers((3, 7)), zeros(9)
    rows = [nbgpu.context().to_device(row) for row in values]
    kernel(np.array([row.address for row in rows], np.uint64), sums, 7, grid_dim=1, block_dim=9)
    equal(sums, np.tile(values.sum(1), 3))


@case("""
__noinline__ void add_to(int* place, int value) { *place += value; }
__global__ void generic_pointers(int* out) {
  __shared__ int shared[48];
  int i = threadIdx.x, own = 100;
  shared[i] = 200;
  int* place = i % 3 == 0 ? &own : i % 3 == 1 ? &shared[i] : &out[i];
  add_to(place, i);
  out[i] = *place + 1000 * __isShared(place) + 2000 * __isGlobal(place);
}""")
def generic_pointers(kernel):
    out = zeros(48)
    kernel(out, grid_dim=1, block_dim=48)
    equal(out, np.arange(48) + np.tile([100, 1200, 2000], 16))


@case("""
struct Node { int value; Node* next; };
__global__ void linked_list(int* sums) {
  Node* head = nullptr;
  for (int i = 0; i <= threadIdx.x; i++) head = new Node{i, head};
  int sum = 0;
  while (head) {
    Node* next = head->next;
    sum += head->value;
    delete head;
    head = next;
  }
  sums[threadIdx.x] = sum;
}""")
def linked_list(kernel):
    sums = zeros(10)
    kernel(sums, grid_dim=1, block_dim=10)
    equal(sums, np.arange(10).cumsum())


@case("""
__global__ void checked_division(const int* x, const int* y, int* out) {
  int divisor = y[threadIdx.x] + 1;
  assert(divisor > 0);
  out[threadIdx.x] = x[threadIdx.x] / divisor;
}""")
def checked_division(kernel):
    x, y, out = numbers(64, low=-99, high=99), numbers(64), zeros(64)
    kernel(x, y, out, grid_dim=1, block_dim=64)
    equal(out, np.trunc(x / (y + 1)))


@case("""
__global__ void black_scholes(const double* spot, double* price, double strike, double rate, double sigma, double t) {
  double s = spot[threadIdx.x], d = (log(s / strike) + (rate + sigma * sigma / 2) * t) / (sigma * sqrt(t));
  price[threadIdx.x] = s * normcdf(d) - strike * exp(-rate * t) * normcdf(d - sigma * sqrt(t));
}""")
def black_scholes(kernel):
    spot, price = np.linspace(30, 90, 64), zeros(64, "f8")
    kernel(spot, price, 50, 0.03, 0.25, 4, grid_dim=1, block_dim=64)
    normal = np.vectorize(lambda value: math.erfc(-value / math.sqrt(2)) / 2)
    d = (np.log(spot / 50) + (0.03 + 0.25**2 / 2) * 4) / 0.5
    np.testing.assert_allclose(price, spot * normal(d) - 50 * math.exp(-0.12) * normal(d - 0.5), rtol=1e-12)


@case("""
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#include <cuda_fp8.h>
__global__ void small_floats(const __half2* x, __half2* y, float* z) {
  __half2 pair = x[threadIdx.x];
  y[threadIdx.x] = __hmax2(__hfma2(pair, pair, __float2half2_rn(-3)), __lowhigh2highlow(pair));
  __nv_bfloat16 brain = __float2bfloat16(__low2float(pair));
  z[threadIdx.x] = float(brain * brain) + float(__nv_fp8_e4m3(__high2float(pair)));
}""")
def small_floats(kernel):
    x, y, z = numbers((40, 2), "f2"), zeros((40, 2), "f2"), zeros(40, "f4")
    kernel(x, y, z, grid_dim=1, block_dim=40)
    equal(y, np.maximum(x * x - 3, x[:, ::-1]))
    equal(z, x[:, 0] ** 2 + x[:, 1])


@case("""
__global__ void wide_integers(const unsigned long long* x, unsigned long long* out) {
  unsigned __int128 product = (unsigned __int128)x[threadIdx.x] * x[threadIdx.x + 1] + x[0];
  out[threadIdx.x] = product % 0xffffffff00000001ull ^ __umul64hi(x[threadIdx.x], x[0]);
}""")
def wide_integers(kernel):
    x, out = numbers(17, "u8", high=2**63) * 2 + 1, zeros(16, "u8")
    kernel(x, out, grid_dim=1, block_dim=16)
    x = x.tolist()
    assert out.tolist() == [(a * b + x[0]) % 0xFFFFFFFF00000001 ^ a * x[0] >> 64 for a, b in zip(x, x[1:])]
