// C = A B in true float32, with no tensor cores. Each value that a thread reads from shared memory feeds a whole row or
// column of its sums, which stay in registers.
#include "tiles.cuh"

// A block makes `Rows` by `Columns` of C, and a thread `Down` by `Across` of those. `Width` divides `n` and `k`.
template <int Rows, int Columns, int Depth, int Down, int Across, int Width, bool IsSliced,
          int Threads = Rows / Down * Columns / Across>
__global__ void __launch_bounds__(Threads, Down * Across > 64 ? 256 / Threads : 512 / Threads)
    matmul_float(const float* a, const float* b, float* c, int m, int n, int k) {
  // Two stages: one is filled while the other is read. A is kept transposed, so that both are read along rows.
  __shared__ alignas(16) float a_tiles[2][Depth][Rows + 4], b_tiles[2][Depth][Columns];
  auto [top, left] = place_tile<Rows, Columns>(blockIdx.x, m, n);
  Slice slice = IsSliced ? place_slice<Depth>(k) : Slice{0, k};
  if (IsSliced) a += slice.start, b += 1LL * slice.start * n, c += 1LL * blockIdx.y * m * n;

  // Rows and columns past the edge repeat the last one. Their sums are never stored, so only K needs zeros.
  constexpr int a_count = Rows * Depth / Width / Threads, a_step = Rows / a_count;
  constexpr int b_count = Depth * Columns / Width / Threads, b_step = Depth / b_count;
  int a_row = threadIdx.x / (Depth / Width), a_depth = threadIdx.x % (Depth / Width) * Width;
  int b_depth = threadIdx.x / (Columns / Width), b_column = threadIdx.x % (Columns / Width) * Width;
  const float* a_sources[a_count];
#pragma unroll
  for (int i = 0; i < a_count; i++) a_sources[i] = a + 1LL * min(top + a_row + i * a_step, m - 1) * k + a_depth;
  const float* b_source = b + 1LL * b_depth * n + min(left + b_column, n - Width);

  using Piece = gpu::Vector<float, Width>;
  Piece a_pieces[a_count], b_pieces[b_count];
  auto fetch = [&](int done) {
    int to_go = slice.length - done;
#pragma unroll
    for (int i = 0; i < a_count; i++) a_pieces[i] = a_depth < to_go ? gpu::load<Width>(a_sources[i] + done) : Piece{};
#pragma unroll
    for (int i = 0; i < b_count; i++) {
      b_pieces[i] = b_depth + i * b_step < to_go ? gpu::load<Width>(b_source + 1LL * (done + i * b_step) * n) : Piece{};
    }
  };
  auto fill = [&](int stage) {
#pragma unroll
    for (int i = 0; i < a_count; i++) {
#pragma unroll
      for (int j = 0; j < Width; j++) a_tiles[stage][a_depth + j][a_row + i * a_step] = a_pieces[i][j];
    }
#pragma unroll
    for (int i = 0; i < b_count; i++) {
      reinterpret_cast<Piece&>(b_tiles[stage][b_depth + i * b_step][b_column]) = b_pieces[i];
    }
  };

  // A thread's rows and columns come in fours. Neighbouring lanes share them, so that their reads merge.
  constexpr int row_step = Rows / Down * 4, column_step = Columns / Across * 4, warps_across = Columns / Across / 8;
  int lane = threadIdx.x % gpu::warp_size, warp = threadIdx.x / gpu::warp_size;
  int row = (warp / warps_across * 4 + lane / 16 * 2 + lane % 2) * 4, column = (warp % warps_across * 8 + lane / 2 % 8) * 4;
  using Four = gpu::Vector<float, 4>;
  Four a_values[2][Down / 4], b_values[2][Across / 4];
  auto read = [&](int stage, int depth) {
#pragma unroll
    for (int i = 0; i < Down / 4; i++) {
      a_values[depth % 2][i] = reinterpret_cast<Four&>(a_tiles[stage][depth][row + i * row_step]);
    }
#pragma unroll
    for (int j = 0; j < Across / 4; j++) {
      b_values[depth % 2][j] = reinterpret_cast<Four&>(b_tiles[stage][depth][column + j * column_step]);
    }
  };

  float sums[Down][Across] = {};
  fetch(0);
  fill(0);
  gpu::barrier();
  read(0, 0);
  for (int done = 0, stage = 0; done < slice.length; done += Depth) {
    fetch(done + Depth);
#pragma unroll
    for (int depth = 0; depth < Depth; depth++) {
      if (depth == Depth - 1) {
        fill(stage ^= 1);
        gpu::barrier();
      }
      read(stage, (depth + 1) % Depth);  // A step ahead, so that no sum waits for it.
#pragma unroll
      for (int i = 0; i < Down; i++) {
#pragma unroll
        for (int step = 0; step < Across; step++) {
          int j = i % 2 ? Across - 1 - step : step;  // Turning back reuses the last operand.
          sums[i][j] += a_values[depth % 2][i / 4][i % 4] * b_values[depth % 2][j / 4][j % 4];
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < Down; i++) {
#pragma unroll
    for (int j = 0; j < Across; j += Width) {
      int y = top + row + i / 4 * row_step + i % 4, x = left + column + j / 4 * column_step + j % 4;
      Piece piece;
#pragma unroll
      for (int part = 0; part < Width; part++) piece[part] = sums[i][j + part];
      if (y < m && x < n) gpu::store<Width>(c + 1LL * y * n + x, piece);
    }
  }
}
