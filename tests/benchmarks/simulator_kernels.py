"""Kernels of many shapes, each with the scalar C that does the same job."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

RANDOM = np.random.default_rng(0)
C_PRELUDE = """#include <math.h>
#define atomicAdd(p, v) (*(p) += (v))
#define atomicMin(p, v) ({ int value = (v); if (value < *(p)) *(p) = value; })
static inline int atomicCAS(int* p, int old, int value) { int seen = *p; if (seen == old) *p = value; return seen; }
"""


class Shape(NamedTuple):
    parameters: str  # The last array is the result.
    body: str  # Of thread `i`, which is less than `threads`.
    sizes: tuple[int, int]  # The second is some ten times the work.
    arguments: Callable  # For a size: the number of threads, and then the arguments.
    c_body: str = ""  # For threads that work together: all of the job.
    block: int = 256

    @property
    def cuda(self):
        head = "#include <mma.h>\n" * ("wmma" in self.body) + f"__global__ void run(int threads, {self.parameters})"
        check = "" if self.c_body else "if (i >= threads) return;"
        return f"{head} {{\n int t = threadIdx.x, i = blockIdx.x * blockDim.x + t; {check}\n{self.body}\n}}"

    @property
    def c(self):
        body = self.c_body or f"for (int i = 0, t = 0; i < threads; i++) {{ {self.body} }}"
        return f"{C_PRELUDE}void run(int threads, {self.parameters.replace('__half', '_Float16')}) {{\n{body}\n}}"


def floats(*shape):
    return RANDOM.random(shape, np.float32)


def integers(count, stop=1 << 30):
    return RANDOM.integers(1, stop, count, np.int32)


def zeros(count, dtype=np.float32):
    return np.zeros(count, dtype)


def square_product(n):
    return n * n, n, floats(n, n), floats(n, n), zeros(n * n)


def block_sums(n):
    return n, floats(n), zeros(n // 256)


SUM_OF_EACH_BLOCK = """for (int block = 0; block < threads / 256; block++) {
      float sum = 0;
      for (int t = 0; t < 256; t++) sum += x[block * 256 + t];
      sums[block] = sum;
    }"""
PRODUCT = """float sum = 0;
    for (int k = 0; k < n; k++) sum += (float)a[i / n * n + k] * (float)b[k * n + i % n];
    c[i] = sum;"""
EACH_PRODUCT = f"for (int i = 0; i < n * n; i++) {{ {PRODUCT} }}"

SHAPES = {
    "vector add": Shape(
        "const float* a, const float* b, float* c",
        "c[i] = a[i] + b[i];",
        (400_000, 4_000_000),
        lambda n: (n, floats(n), floats(n), zeros(n)),
    ),
    "stencil": Shape(
        "int n, const float* a, float* b",
        """if (i >= n && i < n * n - n) b[i] = 0.2f * (a[i] + a[i - 1] + a[i + 1] + a[i - n] + a[i + n]);""",
        (500, 1580),
        lambda n: (n * n, n, floats(n, n), zeros(n * n)),
    ),
    "naive matmul": Shape("int n, const float* a, const float* b, float* c", PRODUCT, (150, 323), square_product),
    "tiled matmul": Shape(
        "int n, const float* a, const float* b, float* c",
        """__shared__ float left[16][16], right[16][16];
        int x = i % 16, y = t / 16, row = blockIdx.x / (n / 16) * 16 + y, column = blockIdx.x % (n / 16) * 16 + x;
        float sum = 0;
        for (int start = 0; start < n; start += 16) {
          left[y][x] = a[row * n + start + x], right[y][x] = b[(start + y) * n + column];
          __syncthreads();
          for (int k = 0; k < 16; k++) sum += left[y][k] * right[k][x];
          __syncthreads();
        }
        c[row * n + column] = sum;""",
        (160, 336),
        square_product,
        EACH_PRODUCT,
    ),
    "tensor cores": Shape(
        "int n, const __half* a, const __half* b, float* c",
        """using namespace nvcuda::wmma;
        int row = i / 32 / (n / 16) * 16, column = i / 32 % (n / 16) * 16;
        fragment<matrix_a, 16, 16, 16, __half, row_major> left;
        fragment<matrix_b, 16, 16, 16, __half, row_major> right;
        fragment<accumulator, 16, 16, 16, float> sum;
        fill_fragment(sum, 0);
        for (int k = 0; k < n; k += 16) {
          load_matrix_sync(left, a + row * n + k, n);
          load_matrix_sync(right, b + k * n + column, n);
          mma_sync(sum, left, right, sum);
        }
        store_matrix_sync(c + row * n + column, sum, n, mem_row_major);""",
        (192, 416),
        lambda n: (n * n // 8, n, *floats(2, n, n).astype(np.float16), zeros(n * n)),
        """static float x[1 << 18], y[1 << 18];
        for (int i = 0; i < n * n; i++) x[i] = a[i], y[i] = b[i];
        { const float *a = x, *b = y; """
        + EACH_PRODUCT
        + "}",
        128,
    ),
    "binary search": Shape(
        "int n, const int* sorted, const int* keys, int* places",
        """int low = 0, high = n;
        while (low < high) { int middle = (low + high) / 2; if (sorted[middle] < keys[i]) low = middle + 1;
                             else high = middle; }
        places[i] = low;""",
        (30_000, 300_000),
        lambda n: (n, 100_000, np.sort(integers(100_000)), integers(n), zeros(n, np.int32)),
    ),
    "Mandelbrot": Shape(
        "int n, float* steps",
        """float cx = i % n * 3.0f / n - 2, cy = i / n * 2.0f / n - 1, x = 0, y = 0;
        int step = 0;
        for (; step < 200 && x * x + y * y < 4; step++) {
          float next = x * x - y * y + cx;
          y = 2 * x * y + cy, x = next;
        }
        steps[i] = step;""",
        (200, 632),
        lambda n: (n * n, n, zeros(n * n)),
    ),
    "ray tracer": Shape(
        "int n, const float* spheres, float* image",
        """float dx = (float)(i % n) / n, dy = (float)(i / n) / n, scale = 1 / sqrtf(dx * dx + dy * dy + 1);
        float nearest = 9;
        for (int s = 0; s < 32; s++) {
          float x = spheres[4 * s], y = spheres[4 * s + 1], z = spheres[4 * s + 2] + 1, r = spheres[4 * s + 3] / 4;
          float along = (x * dx + y * dy + z) * scale, gap = r * r - (x * x + y * y + z * z - along * along);
          if (gap > 0) nearest = fminf(nearest, along - sqrtf(gap));
        }
        image[i] = nearest;""",
        (150, 474),
        lambda n: (n * n, n, floats(32, 4), zeros(n * n)),
    ),
    "n-body": Shape(
        "const float* p, float* pull",
        """float sum = 0;
        for (int j = 0; j < threads; j++) {
          float x = p[3 * j] - p[3 * i], y = p[3 * j + 1] - p[3 * i + 1], z = p[3 * j + 2] - p[3 * i + 2];
          float inverse = 1 / sqrtf(x * x + y * y + z * z + 0.01f);
          sum += x * inverse * inverse * inverse;
        }
        pull[i] = sum;""",
        (800, 2530),
        lambda n: (n, floats(n, 3), zeros(n)),
    ),
    "attention": Shape(
        "const float* q, const float* k, const float* v, float* out",
        """float most = -1e30f, total = 0, sums[16] = {0};
        for (int j = 0; j <= i; j++) {
          float score = 0;
          for (int d = 0; d < 16; d++) score += q[i * 16 + d] * k[j * 16 + d];
          float next = fmaxf(most, score), scale = expf(most - next), weight = expf(score - next);
          for (int d = 0; d < 16; d++) sums[d] = sums[d] * scale + weight * v[j * 16 + d];
          total = total * scale + weight, most = next;
        }
        for (int d = 0; d < 16; d++) out[i * 16 + d] = sums[d] / total;""",
        (400, 1264),
        lambda n: (n, *floats(3, n, 16), zeros(n * 16)),
    ),
    "bitonic sort": Shape(
        "int* keys",
        """__shared__ int s[256];
        s[t] = keys[i];
        __syncthreads();
        for (int k = 2; k <= 256; k *= 2) for (int j = k / 2; j; j /= 2) {
          if ((t ^ j) > t && (s[t] > s[t ^ j]) == !(t & k)) { int own = s[t]; s[t] = s[t ^ j]; s[t ^ j] = own; }
          __syncthreads();
        }
        keys[i] = s[t];""",
        (64 * 256, 640 * 256),
        lambda n: (n, integers(n)),
        """for (int* s = keys; s < keys + threads; s += 256)
          for (int k = 2; k <= 256; k *= 2) for (int j = k / 2; j; j /= 2) for (int t = 0; t < 256; t++)
            if ((t ^ j) > t && (s[t] > s[t ^ j]) == !(t & k)) { int own = s[t]; s[t] = s[t ^ j]; s[t ^ j] = own; }""",
    ),
    "insertion sort": Shape(
        "int* rows",
        """int* row = rows + i * 101;
        for (int j = 1; j < 101; j++) {
          int key = row[j], k = j;
          for (; k > 0 && row[k - 1] > key; k--) row[k] = row[k - 1];
          row[k] = key;
        }""",
        (1024, 10_240),
        lambda n: (n, integers(n * 101)),
    ),
    "one thread's loop": Shape(
        "int n, unsigned* state",
        """unsigned x = 1 + t;
        for (int k = i; k < n; k++) { x ^= x << 13; x ^= x >> 17; x ^= x << 5; state[k % 64] += x; }""",
        (1_000_000, 10_000_000),
        lambda n: (1, n, zeros(64, np.uint32)),
        block=1,
    ),
    "hash table": Shape(
        "int mask, const int* keys, int* table, int* count",
        """for (unsigned slot = keys[i] * 2654435761u >> 8;; slot++) {
          int seen = atomicCAS(&table[slot & mask], 0, keys[i]);
          if (seen == 0) atomicAdd(&count[keys[i] % 64], 1);
          if (seen == 0 || seen == keys[i]) break;
        }""",
        (40_000, 400_000),
        lambda n: (n, (size := 2 << n.bit_length()) - 1, integers(n), zeros(size, np.int32), zeros(64, np.int32)),
    ),
    "histogram": Shape(
        "const int* values, int* bins",
        "atomicAdd(&bins[values[i] % 256], 1);",
        (200_000, 2_000_000),
        lambda n: (n, integers(n), zeros(256, np.int32)),
    ),
    "shuffles": Shape(
        "const float* x, float* sums",
        """float sum = 0;
        for (int k = t % 32; k < 256; k += 32) sum += x[i / 32 * 256 + k];
        for (int distance = 16; distance; distance /= 2) sum += __shfl_down_sync(~0u, sum, distance);
        if (t % 32 == 0) sums[i / 32] = sum;""",
        (200 * 256, 2000 * 256),
        lambda n: (n, floats(n * 8), zeros(n // 32)),
        """for (int row = 0; row < threads / 32; row++) {
          float sum = 0;
          for (int k = 0; k < 256; k++) sum += x[row * 256 + k];
          sums[row] = sum;
        }""",
    ),
    "shared histogram": Shape(
        "const int* values, int* bins",
        """__shared__ int own[256];
        own[t] = 0;
        __syncthreads();
        for (int k = 0; k < 16; k++) atomicAdd(&own[values[k * threads + i] % 256], 1);
        __syncthreads();
        atomicAdd(&bins[t], own[t]);""",
        (50 * 256, 500 * 256),
        lambda n: (n, integers(16 * n), zeros(256, np.int32)),
        "for (int i = 0; i < 16 * threads; i++) bins[values[i] % 256]++;",
    ),
    "tree sum": Shape(
        "const float* x, float* sums",
        """__shared__ float s[256];
        s[t] = x[i];
        for (int half = 128; half; half /= 2) {
          __syncthreads();
          if (t < half) s[t] += s[t + half];
        }
        if (t == 0) sums[blockIdx.x] = s[0];""",
        (400 * 256, 4000 * 256),
        block_sums,
        SUM_OF_EACH_BLOCK,
    ),
    "shuffle sum": Shape(
        "const float* x, float* sums",
        """__shared__ float s[8];
        float sum = x[i];
        for (int distance = 16; distance; distance /= 2) sum += __shfl_down_sync(~0u, sum, distance);
        if (t % 32 == 0) s[t / 32] = sum;
        __syncthreads();
        if (t >= 32) return;
        sum = t < 8 ? s[t] : 0;
        for (int distance = 4; distance; distance /= 2) sum += __shfl_down_sync(~0u, sum, distance);
        if (t == 0) sums[blockIdx.x] = sum;""",
        (400 * 256, 4000 * 256),
        block_sums,
        SUM_OF_EACH_BLOCK,
    ),
    "block scan": Shape(
        "const int* x, int* sums",
        """__shared__ int s[256];
        s[t] = x[i];
        for (int distance = 1; distance < 256; distance *= 2) {
          __syncthreads();
          int before = t >= distance ? s[t - distance] : 0;
          __syncthreads();
          s[t] += before;
        }
        sums[i] = s[t];""",
        (100 * 256, 1000 * 256),
        lambda n: (n, integers(n, 100), zeros(n, np.int32)),
        """for (int first = 0; first < threads; first += 256) {
          int* s = sums + first;
          for (int t = 0; t < 256; t++) s[t] = x[first + t];
          for (int distance = 1; distance < 256; distance *= 2)
            for (int t = 255; t >= distance; t--) s[t] += s[t - distance];
        }""",
    ),
    "sum under a lock": Shape(
        "const int* x, int* lock, int* total",
        """__shared__ int sums[256];
        sums[t] = 0;
        for (int k = 0; k < 32; k++) sums[t] += x[k * threads + i] % 7;
        for (int half = 128; half; half /= 2) {
          __syncthreads();
          if (t < half) sums[t] += sums[t + half];
        }
        if (t) return;
        while (atomicCAS(lock, 0, 1)) {}
        __threadfence();
        *total += sums[0];
        __threadfence();
        atomicExch(lock, 0);""",
        (64 * 256, 640 * 256),
        lambda n: (n, integers(32 * n), zeros(1, np.int32), zeros(1, np.int32)),
        "int sum = 0; for (int i = 0; i < 32 * threads; i++) sum += x[i] % 7; *total = sum;",
    ),
}

# The costliest kinds that are known. Each does next to nothing between the steps that C has no need of.
WORST_SHAPES = {
    "blocks of a thread": SHAPES["vector add"]._replace(block=1, sizes=(100_000, 1_000_000)),
    "interleaved sum": SHAPES["tree sum"]._replace(
        body="""__shared__ float s[256];
        s[t] = x[i];
        for (int step = 1; step < blockDim.x; step *= 2) {
          __syncthreads();
          if (t % (2 * step) == 0) s[t] += s[t + step];
        }
        if (t == 0) sums[blockIdx.x] = s[0];"""
    ),
    "__syncwarp sum": SHAPES["tree sum"]._replace(
        body="""__shared__ float s[256];
        s[t] = x[i];
        for (int half = 16; half; half /= 2) {
          __syncwarp();
          if (t % 32 < half) s[t] += s[t + half];
        }
        if (t % 32 == 0) atomicAdd(&sums[blockIdx.x], s[t]);"""
    ),
    "fields of structs": Shape(
        "float* bodies",
        """float* own = bodies + 5 * i;
        own[2] += own[0] * 0.1f, own[3] += own[1] * 0.1f, own[0] += own[2], own[1] += own[3], own[4] *= 0.9f;""",
        (50_000, 500_000),
        lambda n: (n, floats(5 * n)),
    ),
    "sieve": Shape(
        "int n, unsigned char* marks",
        "for (int multiple = (i + 2) * (i + 2); multiple < n; multiple += i + 2) marks[multiple] = 1;",
        (60_000, 400_000),
        lambda n: (int(n**0.5), n, zeros(n, np.uint8)),
    ),
    "tolerated races": Shape(
        "const int* edges, int* distances",
        "for (int k = 0; k < 8; k++) atomicMin(&distances[edges[8 * i + k]], distances[i] + k);  // race: ok\n",
        (6_000, 60_000),
        lambda n: (n, integers(8 * n, n), integers(n, 1000)),
    ),
}
