// One load or store of any type, with PTX qualifiers that are chosen at compile time.
#pragma once

#include <nbgpu/detail/common.cuh>

namespace gpu::detail {

struct alignas(32) Bits256 {
  unsigned long long x, y, z, w;
};

template <int Bytes> struct BitsOfSize : Identity<unsigned char> {};
template <> struct BitsOfSize<2> : Identity<unsigned short> {};
template <> struct BitsOfSize<4> : Identity<unsigned> {};
template <> struct BitsOfSize<8> : Identity<unsigned long long> {};
template <> struct BitsOfSize<16> : Identity<uint4> {};
template <> struct BitsOfSize<32> : Identity<Bits256> {};

// A type that one instruction moves, as large as `T`.
template <typename T>
using Bits = typename BitsOfSize<sizeof(T)>::Type;

__host__ __device__ constexpr bool is_access_size(long long size_bytes, int most_bytes) {
  return size_bytes > 0 && size_bytes <= most_bytes && (size_bytes & (size_bytes - 1)) == 0;
}

// `__builtin_bit_cast` would refuse __half2, which is not trivially copyable.
template <typename To, typename From>
__device__ __forceinline__ To copy_bits(const From& from) {
  static_assert(__has_trivial_destructor(To) && __has_trivial_destructor(From),
                "an access copies bytes: use a number or a plain struct");
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

inline constexpr char no_qualifier[] = "";

// A "C" operand pastes a constant string into the instruction. Addresses are generic: global or shared.
template <const char* First, const char* Second, typename T>
__device__ __forceinline__ T qualified_load(const volatile T* pointer) {
  Bits<T> bits;
  if constexpr (sizeof(T) == 1) {
    unsigned short wide;  // No register has 8 bits.
    asm volatile("ld%2%3.u8 %0, [%1];" : "=h"(wide) : "l"(pointer), "C"(First), "C"(Second) : "memory");
    bits = wide;
  } else if constexpr (sizeof(T) == 2) {
    asm volatile("ld%2%3.b16 %0, [%1];" : "=h"(bits) : "l"(pointer), "C"(First), "C"(Second) : "memory");
  } else if constexpr (sizeof(T) == 4) {
    asm volatile("ld%2%3.b32 %0, [%1];" : "=r"(bits) : "l"(pointer), "C"(First), "C"(Second) : "memory");
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("ld%2%3.b64 %0, [%1];" : "=l"(bits) : "l"(pointer), "C"(First), "C"(Second) : "memory");
  } else if constexpr (sizeof(T) == 16) {
    asm volatile("ld%5%6.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
                 : "l"(pointer), "C"(First), "C"(Second)
                 : "memory");
  }
  return copy_bits<T>(bits);
}

template <const char* First, const char* Second, typename T>
__device__ __forceinline__ void qualified_store(volatile T* pointer, const T& value) {
  auto bits = copy_bits<Bits<T>>(value);
  if constexpr (sizeof(T) == 1) {
    unsigned short wide = bits;
    asm volatile("st%2%3.u8 [%0], %1;" ::"l"(pointer), "h"(wide), "C"(First), "C"(Second) : "memory");
  } else if constexpr (sizeof(T) == 2) {
    asm volatile("st%2%3.b16 [%0], %1;" ::"l"(pointer), "h"(bits), "C"(First), "C"(Second) : "memory");
  } else if constexpr (sizeof(T) == 4) {
    asm volatile("st%2%3.b32 [%0], %1;" ::"l"(pointer), "r"(bits), "C"(First), "C"(Second) : "memory");
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("st%2%3.b64 [%0], %1;" ::"l"(pointer), "l"(bits), "C"(First), "C"(Second) : "memory");
  } else if constexpr (sizeof(T) == 16) {
    asm volatile("st%5%6.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(pointer), "r"(bits.x), "r"(bits.y), "r"(bits.z),
                 "r"(bits.w), "C"(First), "C"(Second)
                 : "memory");
  }
}

}  // namespace gpu::detail
