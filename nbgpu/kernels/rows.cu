// Softmax and layer norm. A team of threads holds a row in registers, so that memory is read once and written once.
#include "tiles.cuh"

// A team is `Lanes` lanes of a warp or, if that is 0, the block. Each member holds `Loads` vectors of `Width` elements.
// A row that `IsLong` does not fit, and is read again at every pass.
template <typename T, typename Real, int Width, int Loads, int Lanes, bool IsLong>
class Row {
 public:
  __device__ Row(const T* x, long long rows, long long columns) {
    long long row = Lanes ? gpu::global_idx().x / team() : blockIdx.x;
    start_ = (row < rows ? row : 0) * columns, x_ = x + start_;
    size_ = row < rows ? columns : 0;  // A team with no row must still take part in the shuffles.
    if (!IsLong) load(0);
  }

  __device__ Real first() const { return Real(x_[0]); }

  __device__ Real max() {
    Real top = -INFINITY;
    for_each_vector([&](auto& vector, long long, bool is_inside) {
#pragma unroll
      for (int j = 0; j < Width; j++) top = fmax(top, is_inside ? Real(vector[j]) : top);
    });
    if constexpr (Lanes) return gpu::warp::lane_group_max<Lanes>(top);
    else return gpu::block::max(top);
  }

  template <typename Function>
  __device__ Real sum(Function function) {
    Real total = 0;
    double long_total = 0;  // A float would stop growing.
    for_each_vector([&](auto& vector, long long, bool is_inside) {
      Real part = 0;
#pragma unroll
      for (int j = 0; j < Width; j++) part += function(Real(vector[j]));
      if (IsLong) long_total += is_inside ? part : 0;
      else total += is_inside ? part : 0;
    });
    if constexpr (Lanes) return gpu::warp::lane_group_sum<Lanes>(total);
    else return gpu::block::sum(IsLong ? Real(long_total) : total);
  }

  template <typename Function>
  __device__ void write(T* out, Function function) {
    for_each_vector([&](auto vector, long long column, bool is_inside) {
#pragma unroll
      for (int j = 0; j < Width; j++) vector[j] = T(function(Real(vector[j])));
      if (is_inside) gpu::store<Width>(out + start_ + column, vector);
    });
  }

 private:
  __device__ static int team() { return Lanes ? Lanes : blockDim.x; }
  // Each warp takes one run of the row, so that a thread's vectors lie a constant apart and share one address.
  static constexpr int lanes = Lanes ? Lanes : gpu::warp_size, step = lanes * Width;
  __device__ static int place() { return (Lanes ? 0 : threadIdx.x / lanes * Loads * step) + threadIdx.x % lanes * Width; }
  __device__ int left(long long done) const { return int(min(size_ - done, 1LL << 30)) - place(); }

  __device__ void load(long long done) {
#pragma unroll
    for (int i = 0; i < Loads; i++) {
      if (i * step < left(done)) held_[i] = gpu::load<Width>(x_ + done + place() + i * step);
    }
  }

  template <typename Visit>
  __device__ void for_each_vector(Visit visit) {
    long long done = 0;
    do {
      if (IsLong) load(done);
#pragma unroll
      for (int i = 0; i < Loads; i++) visit(held_[i], done + place() + i * step, i * step < left(done));
    } while (IsLong && (done += team() * Loads * Width) < size_);
  }

  gpu::Vector<T, Width> held_[Loads] = {};
  const T* x_;
  long long start_, size_;
};

template <typename T, typename Real, int Width, int Loads, int Lanes, bool IsLong>
__global__ void __launch_bounds__(1024) softmax(const T* x, T* out, long long rows, long long columns) {
  Row<T, Real, Width, Loads, Lanes, IsLong> row(x, rows, columns);
  Real top = row.max();  // Taking it off keeps the powers from overflowing.
  auto power = [=](Real value) -> Real {
    if constexpr (sizeof(T) == 2) return __expf(value - top);  // Its error is far below such a result's rounding.
    else return exp(value - top);
  };
  Real scale = 1 / row.sum(power);
  row.write(out, [=](Real value) { return power(value) * scale; });
}

template <typename T, typename Real, int Width, int Loads, int Lanes, bool IsLong>
__global__ void __launch_bounds__(1024) layer_norm(const T* x, T* out, long long rows, long long columns, Real epsilon) {
  Row<T, Real, Width, Loads, Lanes, IsLong> row(x, rows, columns);
  // Measuring from one of the values keeps the precision of a row that lies far from zero.
  Real origin = row.first(), mean = row.sum([=](Real value) { return value - origin; }) / columns;
  auto deviation = [=](Real value) { return value - origin - mean; };
  Real variance = row.sum([=](Real value) { return deviation(value) * deviation(value); }) / columns;
  Real scale = rsqrt(variance + epsilon);
  row.write(out, [=](Real value) { return deviation(value) * scale; });
}
