/// Hopper's matrix product, which a warpgroup of four warps starts and later waits for. It needs sm_90a.
///
/// One `multiply` adds A times B to D. A has 64 rows and B has `N` columns; both are 32 bytes deep. Every thread of the
/// warpgroup calls each function here together, with the same descriptors.
///
/// | A and B | D | Depth | `Major::mn` |
/// |---|---|---|---|
/// | `__half` | `float`, `__half` | 16 | yes |
/// | `__nv_bfloat16` | `float` | 16 | yes |
/// | `float`, cut to tf32; or `mma::Tf32` | `float` | 8 | no |
/// | `__nv_fp8_e4m3`, `__nv_fp8_e5m2`, in any pair | `float`, `__half` | 32 | no |
/// | `int8_t`, `uint8_t`, in any pair | `int` | 32 | no |
///
///     // Launch: grid_dim=1, block_dim=128
///     #include <nbgpu/wgmma.cuh>
///     namespace wgmma = gpu::wgmma;
///     __global__ void example() {
///       __shared__ gpu::SharedTile<float, 64, 32> a;
///       __shared__ gpu::SharedTile<float, 8, 32> b;
///       for (int i = threadIdx.x; i < 64 * 32; i += 128) a(i / 32, i % 32) = i / 32;
///       for (int i = threadIdx.x; i < 8 * 32; i += 128) b(i / 32, i % 32) = i / 32;
///       gpu::fence_async_shared();
///       gpu::barrier();
///       wgmma::Accumulator<float, 8> d = {};
///       wgmma::fence(d);
///       for (int k = 0; k < 32; k += 8) {
///         wgmma::multiply(d, wgmma::describe<gpu::Major::k>(a, 0, k), wgmma::describe<gpu::Major::k>(b, 0, k));
///       }
///       wgmma::commit();
///       wgmma::wait<0>(d);
///       for (int i = 0; i < d.size; ++i) assert(d[i] == 32 * d.row(i) * d.column(i));
///     }
#pragma once

#include <nbgpu/detail/wgmma_instruction.cuh>
#include <nbgpu/id.cuh>
#include <nbgpu/memory.cuh>
#include <nbgpu/mma.cuh>
#include <nbgpu/tile.cuh>

namespace gpu::detail {

template <typename... Delay>
__device__ __forceinline__ void require_wgmma() {
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
  static_assert(is_at_least<10000, Delay...>, "gpu::wgmma needs sm_90a: only Hopper has it");
#endif
}

template <typename D> struct WgmmaRegister : Identity<unsigned> {};
template <> struct WgmmaRegister<float> : Identity<float> {};

// The compiler takes a wgmma for finished once issued. This stops it from moving the registers' uses past this point.
template <typename Register, int Count>
__device__ __forceinline__ void pin(Register (&registers)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; i++) {
    if constexpr (is_same<Register, float>) asm volatile("" : "+f"(registers[i]) : : "memory");
    else asm volatile("" : "+r"(registers[i]) : : "memory");
  }
}

template <typename Operand>
__device__ __forceinline__ void pin_operand(Operand& operand) { pin(operand.registers); }
template <typename Operand, int Count>
__device__ __forceinline__ void pin_operand(Operand (&operands)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; i++) pin(operands[i].registers);
}

__device__ __forceinline__ int first_wgmma_row() { return warp_id() % 4 * 16 + lane_id() / 4; }

template <bool Transpose, int Rows, int Columns, int N>
__host__ __device__ constexpr int warp_tile_length() {
  constexpr int length = Transpose ? Rows : Columns;
  static_assert(Rows * Columns == 16 * length && length % 16 == 0 && length <= N,
                "a warp's tile is 16 by a multiple of 16 up to N, or with Transpose the other way round");
  return length;
}

}  // namespace gpu::detail

namespace gpu::wgmma {

/// One thread's share of the 64 by `N` result. `T` is `float`, `__half` or `int`. `N` is a multiple of 8 up to 256; for
/// `int`, one above 32 is a multiple of 16. Start it at zero with `= {}`. Index it only in loops that are unrolled.
template <typename T, int N>
struct Accumulator {
  static_assert(detail::is_same<T, float> || detail::is_same<T, __half> || detail::is_same<T, int>,
                "a wgmma accumulator holds float, __half or int");
  static_assert(N >= 8 && N <= 256 && N % 8 == 0, "a wgmma's N is a multiple of 8, from 8 to 256");
  static_assert(!detail::is_same<T, int> || N <= 32 || N % 16 == 0, "for integers, an N above 32 is a multiple of 16");

  /// The number of elements that each thread holds.
  static constexpr int size = N / 2;

  /// The elements in order: as `float`, or else packed in `unsigned` words.
  typename detail::WgmmaRegister<T>::Type registers[size * sizeof(T) / 4];

  /// Returns one of this thread's elements. Those at `2 * i` and `2 * i + 1` are neighbours in a row.
  __device__ T& operator[](int index) { return reinterpret_cast<T*>(registers)[index]; }
  __device__ const T& operator[](int index) const { return reinterpret_cast<const T*>(registers)[index]; }

  /// Returns where one of this thread's elements lies in the result.
  __device__ static int row(int index) { return detail::first_wgmma_row() + index / 2 % 2 * 8; }
  __device__ static int column(int index) { return index / 4 * 8 + lane_id() % 4 * 2 + index % 2; }
};

/// One thread's share of an A that is in registers. For 16-bit types, elements `8 * j` to `8 * j + 7` of an
/// `Accumulator` are, in order, the fragment for its columns from `16 * j`: so one product can feed the next.
template <typename T>
struct Fragment {
  /// The number of elements that each thread holds.
  static constexpr int size = 16 / sizeof(T);

  /// The elements, packed in order.
  unsigned registers[4];

  /// Returns one of this thread's elements.
  __device__ T& operator[](int index) { return reinterpret_cast<T*>(registers)[index]; }
  __device__ const T& operator[](int index) const { return reinterpret_cast<const T*>(registers)[index]; }

  /// Returns where one of this thread's elements lies in A.
  __device__ static int row(int index) { return detail::first_wgmma_row() + index / (size / 4) % 2 * 8; }
  __device__ static int column(int index) {
    return index / (size / 2) * size + lane_id() % 4 * (size / 4) + index % (size / 4);
  }
};

/// Returns the 16 columns of `d` from `column`, a multiple of 16, rounded to `__half` or `__nv_bfloat16`.
template <typename T, int N>
[[nodiscard]] __device__ __forceinline__ Fragment<T> to_fragment(const Accumulator<float, N>& d, int column) {
  Fragment<T> fragment;
#pragma unroll
  for (int i = 0; i < 4; i++)
    fragment.registers[i] = mma::round_pair<T>(d[column / 2 + 2 * i], d[column / 2 + 2 * i + 1]);
  return fragment;
}

/// Writes the calling warp's 16 rows of some fragments, from `column` on, to a tile of `__half` or `__nv_bfloat16`.
/// With `Transpose`, they become the tile's 16 columns.
template <bool Transpose = false, typename T, int Rows, int Columns, int SwizzleBytes, int Count>
__device__ __forceinline__ void store(SharedTile<T, Rows, Columns, SwizzleBytes>& tile,
                                      const Fragment<T> (&fragments)[Count], int column = 0) {
  constexpr int length = detail::warp_tile_length<Transpose, Rows, Columns, 16 * Count>();
  static_assert(sizeof(T) == 2, "wgmma::store takes fragments of __half or __nv_bfloat16");
  int lane = lane_id();
#pragma unroll
  for (int done = 0; done < length; done += 16) {
    auto words = detail::copy_bits<Vector<unsigned, 4>>(fragments[(column + done) / 16]);
    if constexpr (Transpose) mma::store_matrix<true>(&tile(done + lane / 16 * 8 + lane % 8, lane & 8), words);
    else mma::store_matrix(&tile(lane % 16, done + lane / 16 * 8), words);
  }
}

/// The same for the sums in `d`. The tile is of `float`, or they are rounded to `__half` or `__nv_bfloat16`.
template <bool Transpose = false, typename T, int Rows, int Columns, int SwizzleBytes, int N>
__device__ __forceinline__ void store(SharedTile<T, Rows, Columns, SwizzleBytes>& tile, const Accumulator<float, N>& d,
                                      int column = 0) {
  constexpr int length = detail::warp_tile_length<Transpose, Rows, Columns, N>();
  if constexpr (detail::is_same<T, float>) {
#pragma unroll
    for (int i = 0; i < length / 2; i += 2) {
      int first = column / 2 + i, row = lane_id() / 4 + i / 2 % 2 * 8, place = d.column(i);
      if constexpr (Transpose) tile(place, row) = d[first], tile(place + 1, row) = d[first + 1];
      else reinterpret_cast<float2&>(tile(row, place)) = {d[first], d[first + 1]};
    }
  } else {
    Fragment<T> fragments[length / 16];
#pragma unroll
    for (int done = 0; done < length; done += 16) fragments[done / 16] = to_fragment<T>(d, column + done);
    store<Transpose>(tile, fragments);
  }
}

/// Says where an operand lies in shared memory. `describe` makes one for a `SharedTile`, and sets `Extent` to the
/// tile's size along M or N, so that a product that is too large for the tile fails to compile.
template <typename T, Major Order, int SwizzleBytes, int Extent = 256>
struct Descriptor {
  /// What the instruction takes.
  unsigned long long bits;

  /// Makes one for any layout, from the PTX ISA's leading and stride offsets. All three are multiples of 16 bytes.
  /// The swizzle follows the address, so its pattern starts at a multiple of `8 * SwizzleBytes`.
  __device__ static Descriptor at(const T* start, int leading_bytes, int stride_bytes) {
    return {detail::descriptor_bits<SwizzleBytes>(start, leading_bytes, stride_bytes)};
  }

  /// Returns the descriptor that starts `offset` elements later in memory, which is a multiple of 16 bytes.
  __device__ Descriptor operator+(int offset) const {
    return {detail::advance_descriptor(bits, offset * int(sizeof(T)))};
  }
};

/// Returns the descriptor of the operand that starts at `tile(row, column)`. `row` is a multiple of 8. `column` is a
/// multiple of the depth for `Major::k`, and of `tile.panel_columns` for `Major::mn`.
template <Major Order, typename T, int Rows, int Columns, int SwizzleBytes>
[[nodiscard]] __device__ __forceinline__ auto describe(const SharedTile<T, Rows, Columns, SwizzleBytes>& tile,
                                                       int row = 0, int column = 0) {
  static_assert((Order == Major::k ? Columns : Rows) * sizeof(T) >= 32,
                "a wgmma's tile is at least 32 bytes deep in K");
  using Offsets = detail::TileOffsets<Order, Rows, SwizzleBytes>;
  using Result = Descriptor<T, Order, SwizzleBytes, Order == Major::k ? Rows : Columns>;
  return Result::at(tile.elements, Offsets::leading_bytes, Offsets::stride_bytes) + tile.unswizzled_index(row, column);
}

/// What `multiply` does with the product.
enum class Product {
  added,            ///< D + A B. Integers wrap.
  subtracted,       ///< D - A B, for floating point.
  added_saturating, ///< D + A B, for integers, held within the range of `int`.
};

}  // namespace gpu::wgmma

namespace gpu::detail {

template <wgmma::Product How, typename A, Major OrderA, typename D, int N, typename Source, typename B, Major OrderB,
          int SwizzleBytes, int Extent>
__device__ __forceinline__ void start_wgmma(wgmma::Accumulator<D, N>& d, Source a,
                                            wgmma::Descriptor<B, OrderB, SwizzleBytes, Extent> b, bool accumulate) {
  constexpr MmaFamily family = WgmmaType<A>::family;
  constexpr bool is_integer = family == MmaFamily::int8;
  constexpr bool negate = How == wgmma::Product::subtracted, saturate = How == wgmma::Product::added_saturating;
  require_wgmma<D>();
  static_assert(is_wgmma_factor<A> && is_wgmma_factor<B>,
                "wgmma multiplies __half, __nv_bfloat16, float, __nv_fp8_e4m3, __nv_fp8_e5m2, int8_t or uint8_t");
  static_assert(family == WgmmaType<B>::family, "A and B have one type, or are two 8-bit floats or two 8-bit integers");
  static_assert(is_same<D, int> == is_integer, "integers add up in an int accumulator, and nothing else does");
  static_assert(!is_same<D, __half> || family == MmaFamily::half || family == MmaFamily::fp8,
                "only __half and 8-bit floats add up in a __half accumulator: use float");
  static_assert(sizeof(A) == 2 || (OrderA == Major::k && OrderB == Major::k),
                "wgmma takes Major::mn only for __half and __nv_bfloat16: transpose the tile");
  static_assert(N <= Extent, "B's tile is smaller along N than the accumulator");
  static_assert(!negate || !is_integer, "wgmma cannot subtract a product of integers");
  static_assert(!saturate || is_integer, "only a product of integers can saturate");
  using Opcode = Pasted<wgmma_opcode<D, N, A, B, saturate>>;
  using Immediates =
      Pasted<wgmma_immediates<A, negate, is_same<Source, const unsigned*>, OrderA == Major::mn, OrderB == Major::mn>>;
  WgmmaStatement<sizeof(d) / 4>::template issue<Opcode, Immediates>(d.registers, a, b.bits, accumulate);
}

template <wgmma::Product, typename A, Major, typename... Others>
__device__ void start_wgmma(const Others&...) {
  static_assert(sizeof(A) == 0, "wgmma reads B from shared memory: pass a wgmma::Descriptor");
}

}  // namespace gpu::detail

namespace gpu::wgmma {

/// Lets products use registers that the threads have touched. Call it before each batch of `multiply` calls, with the
/// accumulators and fragments that they use, or arrays of them.
template <typename... Registers>
__device__ __forceinline__ void fence(Registers&... operands) {
  detail::require_wgmma<Registers...>();
  (detail::pin_operand(operands), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/// Starts adding `a` times `b` to `d`, or overwriting `d` where `accumulate` is false. `b` is a `Descriptor`.
/// Until its `wait`, nothing may change the tiles or the fragment, and only another `multiply` may use `d`.
/// Tiles that threads wrote need `fence_async_shared()` and a barrier first.
template <Product How = Product::added, typename D, int N, typename A, Major Order, int SwizzleBytes, int Extent,
          typename B>
__device__ __forceinline__ void multiply(Accumulator<D, N>& d, Descriptor<A, Order, SwizzleBytes, Extent> a, B b,
                                         bool accumulate = true) {
  static_assert(Extent >= 64, "A's tile is smaller along M than a wgmma's 64 rows");
  detail::start_wgmma<How, A, Order>(d, a.bits, b, accumulate);
}
template <Product How = Product::added, typename D, int N, typename A, typename B>
__device__ __forceinline__ void multiply(Accumulator<D, N>& d, const Fragment<A>& a, B b, bool accumulate = true) {
  detail::start_wgmma<How, A, Major::k>(d, a.registers, b, accumulate);
}

/// Makes one group of the products that the warpgroup has started since its last group.
template <typename... Delay>
__device__ __forceinline__ void commit() {
  detail::require_wgmma<Delay...>();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for all of the warpgroup's groups but the latest `Pending`. Pass the accumulators that are read next, so that
/// the compiler keeps those reads after the wait.
template <int Pending, typename... Registers>
__device__ __forceinline__ void wait(Registers&... operands) {
  detail::require_wgmma<Registers...>();
  static_assert(Pending >= 0, "the number of groups left pending cannot be negative");
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  (detail::pin_operand(operands), ...);
}

}  // namespace gpu::wgmma
