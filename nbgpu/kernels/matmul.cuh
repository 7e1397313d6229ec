// What the matrix products share: the problem, the sharing out of its tiles, and the way to the result.
#pragma once

#include <nbgpu/scheduler.cuh>
#include <nbgpu/tile.cuh>

#include "common.cuh"

using gpu::Major;

// Batches have two dimensions, `outer` and `inner`. A stride of 0 broadcasts. `mn` runs along A's rows or B's columns.
struct Strides {
  long long outer, inner, mn, k;
};

struct Problem {
  int m, n, k, outer, inner;
  int slices;  // Where tiles are too few to fill the GPU, this many blocks share each one's K, and each has its own C.
  Strides a, b, a_scales, b_scales;

  __device__ int tiles(int rows, int columns) const {
    return outer * inner * slices * ceiling(m, rows) * ceiling(n, columns);
  }
};

// One tile of one C, and its steps along K.
struct Work {
  int outer, inner, slice, top, left;
  gpu::Steps steps;

  __device__ long long offset(const Strides& strides) const { return outer * strides.outer + inner * strides.inner; }
};

template <int Rows, int Columns, int Depth>
__device__ Work place_work(unsigned tile, const Problem& p) {
  unsigned down = ceiling(p.m, Rows), across = ceiling(p.n, Columns), steps = ceiling(p.k, Depth);
  Work work = {0, 0, 0, 0, 0, {0, int(steps)}};
  if (p.outer * p.inner * p.slices > 1) {  // Divisions are slow, and delay the first load.
    unsigned matrix = tile / (down * across), batch = matrix / p.slices, slice = matrix % p.slices;
    work = {int(batch / p.inner), int(batch % p.inner), int(slice), 0, 0, gpu::share_of_steps(steps, slice, p.slices)};
    tile %= down * across;
  }
  auto [row, column] = gpu::banded_tile(tile, down, across);
  work.top = row * Rows, work.left = column * Columns;
  return work;
}

// `Extent` rows of A or columns of B by `Depth` of K, lying in shared memory as they do in global memory.
template <typename T, Major Order, int Extent, int Depth>
using OperandTile = gpu::SwizzledTile<T, Order == Major::k ? Extent : Depth, Order == Major::k ? Depth : Extent>;

// Returns the row and column in memory of an operand's element.
template <Major Order>
__device__ int2 in_memory(int mn, int k) { return Order == Major::k ? int2{mn, k} : int2{k, mn}; }

// What fp8's sums are multiplied by: a number, and a factor for each row and each column where there are any.
struct Scales {
  const float *rows, *columns;
  float all;

  __device__ float of_row(const Work& work, int row, const Problem& p) const {
    return rows ? all * rows[work.offset(p.a_scales) + min(row, p.m - 1) * p.a_scales.mn] : all;
  }
  __device__ float of_column(const Work& work, int column, const Problem& p) const {
    return columns ? columns[work.offset(p.b_scales) + min(column, p.n - 1) * p.b_scales.mn] : 1;
  }
};

// The C that a tile belongs to. It `IsTransposed` where A and B have changed places. Rows and columns are those in
// memory, and what lies outside C is dropped.
template <typename Out, bool IsTransposed = false>
class Result {
 public:
  __device__ Result(Out* c, const Work& work, const Problem& p)
      : c_(c + ((1LL * work.slice * p.outer + work.outer) * p.inner + work.inner) * p.m * p.n),
        rows_(IsTransposed ? p.n : p.m), columns_(IsTransposed ? p.m : p.n) {}

  __device__ Out* at(int row, int column) const { return c_ + 1LL * row * columns_ + column; }

  // Stores `Count` neighbours in a row, in one access where the rows allow it.
  template <int Count>
  __device__ void store(int row, int column, const gpu::Vector<Out, Count>& values) const {
    Out* start = at(row, column);
    int left = row < rows_ ? columns_ - column : 0;
    if (columns_ % Count == 0) {
      if (left > 0) gpu::store<Count>(start, values);
    } else {
#pragma unroll
      for (int i = 0; i < Count; i++) {
        if (i < left) start[i] = values[i];
      }
    }
  }

  // `Threads` threads copy a tile from shared memory, row by row. `Width` divides C's rows.
  template <int Width, int Threads, int Rows, int Columns, int SwizzleBytes>
  __device__ void copy(int top, int left, const gpu::SharedTile<Out, Rows, Columns, SwizzleBytes>& tile,
                       unsigned thread) const {
    constexpr int across = Columns / Width < Threads ? Columns / Width : Threads, step = Threads / across;
    constexpr int batch = Rows / step < 8 ? Rows / step : 8;  // A branch around each load and store would cost more.
    static_assert(Rows % (batch * step) == 0);
    unsigned first = thread % Threads / across;
    int height = min(rows_ - top, Rows) - first;
#pragma unroll
    for (int done = 0; done < Columns; done += across * Width) {
      int column = done + thread % across * Width;
      if (left + column >= columns_) break;
      Out* place = at(top + first, left + column);
#pragma unroll
      for (int row = 0; row < Rows; row += batch * step) {
        gpu::Vector<Out, Width> held[batch];
#pragma unroll
        for (int i = 0; i < batch; i++) held[i] = gpu::load<Width>(&tile(first + row + i * step, column));
#pragma unroll
        for (int i = 0; i < batch; i++, place += 1LL * step * columns_) {
          asm("" : "+l"(place));  // Or the compiler works each address out from the start.
          __builtin_assume(__isGlobal(place));
          if (row + i * step < height) gpu::store<Width>(place, held[i]);
        }
      }
    }
  }

 private:
  Out* c_;
  int rows_, columns_;
};
