// C = A B where B has few columns. That takes as long as reading A, and no other warp needs a warp's share of it. So
// the operands go straight from global memory to the tensor cores' registers, with no stages and no barriers.
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "matmul.cuh"
#include "warp_tiles.cuh"

template <typename T> constexpr auto fp8_format = __NV_E4M3;
template <> constexpr auto fp8_format<__nv_fp8_e5m2> = __NV_E5M2;

template <typename T>
__device__ unsigned as_halves(unsigned short pair) {
  __half2_raw halves = __nv_cvt_fp8x2_to_halfraw2(pair, fp8_format<T>);
  return reinterpret_cast<unsigned&>(halves);
}

// `mma` wants four lanes to share a row, and gives each a few elements from here and there. But the order of K does not
// matter, so long as A and B agree on it. So a lane takes a piece of 16 bytes in a row, and the four take a step of 64.
// A warp has `Extent` rows of A or columns of B, and loads `Width` elements at a time.
template <typename T, Major Order, int Width, int Extent, int Steps>
class Strip {
 public:
  // Rows and columns past the edge repeat the last one. Their sums are never stored.
  __device__ Strip(const T* matrix, const Strides& strides, const Work& work, int first, int size)
      : stride_(Order == Major::k ? 1 : strides.k) {
#pragma unroll
    for (int i = 0; i < Extent / 8; i++) {
      rows_[i] = matrix + work.offset(strides) + min(first + 8 * i + int(gpu::lane_id()) / 4, size - 1) * strides.mn;
    }
  }

  // Loads the steps from `first` on, with zeros after `to_go` elements.
  __device__ void load(int first, int to_go) {
    int own = gpu::lane_id() % 4 * widest<T>;
#pragma unroll
    for (int row = 0; row < Extent / 8; row++) {
      const T* start = rows_[row] + (first + own) * stride_;
#pragma unroll
      for (int i = 0; i < Steps * loads; i++) {
        int k = i / loads * 4 * widest<T> + i % loads * Width;
        auto& held = held_[row][i / loads][i % loads] = {};
        if (k < to_go - own) held.load(start + k * stride_);
      }
    }
  }

  // Returns a register of a fragment. fp8 is widened to halves, and a float to a double, and neither loses anything.
  __device__ auto word(int row, int step, int index) const {
    gpu::Vector<Conditional<sizeof(T) == 1, unsigned short, unsigned>, sizeof(T) == 1 ? 8 : 4> words;
    memcpy(&words, held_[row][step], sizeof(words));
    if constexpr (sizeof(T) == 4) return double(__uint_as_float(words[index]));
    else if constexpr (sizeof(T) == 2) return words[index];
    else return as_halves<T>(words[index]);
  }

 private:
  static constexpr int loads = widest<T> / Width;
  const T* rows_[Extent / 8];
  long long stride_;
  Packed<T, Width> held_[Extent / 8][Steps][loads];
};

// A block makes `Rows` by `Columns` of C. Its warps take turns along K, `Steps` at a time, and add up at the end.
// Launch it with shared memory for a tile of floats for each warp, and for their padding. Its bounds name a
// number of blocks for the same reason as in matmul_vectors.cu.
template <typename A, typename B, Major OrderA, Major OrderB, typename Out, bool IsTransposed, int WidthA, int WidthB,
          int Rows, int Columns, int Steps>
__global__ void __launch_bounds__(Rows * Columns > 512 ? 256 : 512, 1)
    matmul_thin(const A* a, const B* b, Out* c, const float* a_scales, const float* b_scales, float scale,
                const __grid_constant__ Problem p) {
  using Factor = Conditional<sizeof(A) == 4, double, Conditional<sizeof(A) == 2, A, __half>>;
  constexpr int depth = Steps * 4 * widest<A>, product_depth = sizeof(A) == 4 ? 8 : 16;
  Work work = place_work<Rows, Columns, depth>(blockIdx.x, p);
  int warp = threadIdx.x / gpu::warp_size, warps = blockDim.x / gpu::warp_size;
  Strip<A, OrderA, WidthA, Rows, Steps> from_a(a, p.a, work, work.top, p.m);
  Strip<B, OrderB, WidthB, Columns, Steps> from_b(b, p.b, work, work.left, p.n);

  wait_for_previous_kernel();
  Scales scales = {a_scales, b_scales, 1};  // These are asked for now, and not waited for until the end.
  float row_scales[Rows / 8], column_scales[Columns / 4];
#pragma unroll
  for (int i = 0; i < Rows / 8; i++) row_scales[i] = scales.of_row(work, work.top + 8 * i + gpu::lane_id() / 4, p);
#pragma unroll
  for (int j = 0; j < Columns / 4; j++) {
    column_scales[j] = scales.of_column(work, work.left + j / 2 * 8 + gpu::lane_id() % 4 * 2 + j % 2, p);
  }
  mma::Accumulator<Conditional<sizeof(A) == 4, double, float>, 16, 8> sums[Rows / 16][Columns / 8] = {};
#pragma unroll 1
  for (int turn = work.steps.begin + warp; turn < work.steps.end; turn += warps) {
    from_a.load(turn * depth, p.k - turn * depth), from_b.load(turn * depth, p.k - turn * depth);
#pragma unroll
    for (int product = 0; product < depth / product_depth; product++) {
      constexpr int per_step = depth / product_depth / Steps;
      int step = product / per_step, first = product % per_step * 2;
#pragma unroll
      for (int i = 0; i < Rows / 16; i++) {
        mma::A<Factor, 16, product_depth> left;
#pragma unroll
        for (int r = 0; r < 4; r++) left.registers[r] = from_a.word(2 * i + r % 2, step, first + r / 2);
#pragma unroll
        for (int j = 0; j < Columns / 8; j++) {
          mma::B<Factor, product_depth, 8> right = {{from_b.word(j, step, first), from_b.word(j, step, first + 1)}};
          multiply(sums[i][j], left, right);
        }
      }
    }
  }

  // Each warp's sums lie in shared memory as C's do in global memory.
  constexpr Major order = IsTransposed ? Major::mn : Major::k;
  constexpr int height = IsTransposed ? Columns : Rows, breadth = IsTransposed ? Rows : Columns;
  auto* parts = gpu::external_memory<float[height][breadth + 4]>();
#pragma unroll
  for (int i = 0; i < Rows * Columns / gpu::warp_size; i++) {
    int down = i / 4 % (Rows / 16), across = i / 4 / (Rows / 16);
    auto& sum = sums[down][across];
    auto [y, x] = in_memory<order>(16 * down + sum.row(i % 4), 8 * across + sum.column(i % 4));
    float factor = sizeof(A) == 1 ? scale * row_scales[2 * down + i / 2 % 2] * column_scales[2 * across + i % 2] : 1;
    parts[warp][y][x] = float(sum[i % 4]) * factor;
  }
  gpu::barrier();
  Result<Out, IsTransposed> result(c, work, p);
  auto [top, left] = in_memory<order>(work.top, work.left);
#pragma unroll 1
  for (int i = 4 * threadIdx.x; i < Rows * Columns; i += 4 * blockDim.x) {
    int y = i / breadth, x = i % breadth;
    auto total = gpu::load<4>(&parts[0][y][x]);
#pragma unroll 4
    for (int other = 1; other < warps; other++) {
      auto part = gpu::load<4>(&parts[other][y][x]);
#pragma unroll
      for (int j = 0; j < 4; j++) total[j] += part[j];
    }
    result.template store<4>(top + y, left + x, {{Out(total[0]), Out(total[1]), Out(total[2]), Out(total[3])}});
  }
}
