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

// Returns the 16 bytes that start `skip` elements into `low`, and go on in `high`. Registers have no index, so the
// words move by each bit of `skip` in turn.
template <typename T, int Width>
__device__ gpu::Vector<T, Width> joined(gpu::Vector<T, Width> low, gpu::Vector<T, Width> high, unsigned skip) {
  unsigned words[8], skip_bytes = skip * sizeof(T);
  memcpy(words, &low, 16), memcpy(words + 4, &high, 16);
#pragma unroll
  for (int i = 0; i < 6; i++) words[i] = skip_bytes & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; i++) words[i] = skip_bytes & 4 ? words[i + 1] : words[i];
#pragma unroll
  for (int i = 0; i < 4; i++) words[i] = __funnelshift_r(words[i], words[i + 1], 8 * skip_bytes);
  memcpy(&low, words, 16);
  return low;
}

// Whether a tile's rows are longer than a line. Shorter ones would be mostly ends.
template <typename Out, int Columns>
constexpr bool is_worth_realigning = Columns * sizeof(Out) > 128;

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
                       int thread) const {
    constexpr int across = Columns / Width < Threads ? Columns / Width : Threads, step = Threads / across;
    int first = thread / across, height = min(rows_ - top, Rows) - first;
#pragma unroll
    for (int done = 0; done < Columns; done += across * Width) {
      int column = done + thread % across * Width;
      if (left + column >= columns_) break;
      Out* place = at(top + first, left + column);
#pragma unroll
      for (int row = 0; row < Rows; row += step, place += 1LL * step * columns_) {
        if (row < height) gpu::store<Width>(place, gpu::load<Width>(&tile(first + row, column)));
      }
    }
  }

  // The same where C's rows are not aligned. A store that covers only part of a sector costs many whole ones, so each
  // row goes out in aligned pieces of 16 bytes, and only its ends as single elements. The tile comes in panels:
  // `fill(column)` brings one, and `element(row, column)` must find that and the one before. It starts at `begin`.
  template <int Threads, int Rows, int Columns, int Panel, typename Fill, typename Element>
  __device__ void copy_realigned(int top, int left, int begin, int thread, Fill fill, Element element) const {
    constexpr unsigned width = widest<Out>, across = Panel / width;
    int height = min(rows_ - top, Rows), end = min(columns_ - left, Columns);
    auto past = [&](int row, int column, unsigned unit) {  // How many elements this one lies past a boundary.
      return int(unsigned(reinterpret_cast<size_t>(at(top + row, left + column)) / sizeof(Out)) % unit);
    };
    auto copy_end = [&](int inside) {  // What there is of the piece that this column lies in, unless it is whole.
#pragma unroll 2
      for (int row = thread / width; row < height; row += Threads / width) {
        int first = inside - past(row, inside, width), column = first + thread % width;
        bool is_whole = first >= begin && first + int(width) <= end;
        if (!is_whole && column >= begin && column < end) *at(top + row, left + column) = element(row, column);
      }
    };
#pragma unroll
    for (int panel = 0; panel <= Columns; panel += Panel) {
      if (panel < begin || panel >= end + Panel) continue;
      if (panel < Columns && panel < end) fill(panel);
      if (panel == begin) copy_end(begin);
#pragma unroll
      for (int done = 0; done < Rows; done += Threads / across) {
        int row = done + thread / across, column = panel - past(row, panel, Panel) + thread % across * width;
        if (row >= height || column < begin || column + int(width) > end) continue;
        auto piece = [&](unsigned inside) { return gpu::load<width>(&element(row, inside / width * width)); };
        auto values = joined(piece(column), piece(column + width - 1), column % width);
        gpu::store<width>(at(top + row, left + column), values);
      }
    }
    copy_end(end - 1);
  }

 private:
  Out* c_;
  int rows_, columns_;
};
