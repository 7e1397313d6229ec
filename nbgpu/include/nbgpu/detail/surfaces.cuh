// The surface functions of a whole program, in place of NVIDIA's. A CUDA array there is rows in ordinary memory, so
// these are plain loads and stores, and every check applies. As in CUDA, x counts bytes.
#pragma once

#pragma push_macro("assert")  // A program may have one of its own.
#include <assert.h>

namespace __nbgpu {

// What a cudaSurfaceObject_t points to. `programs/api/surfaces.py` writes it.
struct Surface {
  char* texels;
  int row_bytes, height, depth;
};

__device__ inline int clamped(int value, int last) { return value < 0 ? 0 : value > last ? last : value; }

// Returns null for a place that reads as zero.
template <typename T>
__device__ T* texel(cudaSurfaceObject_t object, int x, int y, int z, cudaSurfaceBoundaryMode mode) {
  const Surface& surface = *reinterpret_cast<const Surface*>(object);
  int column = clamped(x, surface.row_bytes - int(sizeof(T)));
  int row = clamped(y, surface.height - 1), slice = clamped(z, surface.depth - 1);
  bool is_inside_the_surface = mode == cudaBoundaryModeClamp || (column == x && row == y && slice == z);
  if (!is_inside_the_surface && mode == cudaBoundaryModeZero) return 0;
  assert(is_inside_the_surface);
  assert(column % sizeof(T) == 0 && "x counts bytes");
  return reinterpret_cast<T*>(surface.texels + (size_t(slice) * surface.height + row) * surface.row_bytes + column);
}

}  // namespace __nbgpu

// Defines surfNAMEread, in both its forms, and surfNAMEwrite. The last arguments are the coordinates' declarations.
#define NBGPU_SURFACE(NAME, Y, Z, ...)                                                                                 \
  template <typename T>                                                                                                \
  __device__ T surf##NAME##read(cudaSurfaceObject_t surface, __VA_ARGS__, NBGPU_MODE) {                                \
    const T* place = __nbgpu::texel<T>(surface, x, Y, Z, mode);                                                        \
    return place ? *place : T();                                                                                       \
  }                                                                                                                    \
  template <typename T>                                                                                                \
  __device__ void surf##NAME##read(T* result, cudaSurfaceObject_t surface, __VA_ARGS__, NBGPU_MODE) {                  \
    const T* place = __nbgpu::texel<T>(surface, x, Y, Z, mode);                                                        \
    *result = place ? *place : T();                                                                                    \
  }                                                                                                                    \
  template <typename T>                                                                                                \
  __device__ void surf##NAME##write(T value, cudaSurfaceObject_t surface, __VA_ARGS__, NBGPU_MODE) {                   \
    if (T* place = __nbgpu::texel<T>(surface, x, Y, Z, mode)) *place = value;                                          \
  }
#define NBGPU_MODE cudaSurfaceBoundaryMode mode = cudaBoundaryModeTrap

NBGPU_SURFACE(1D, 0, 0, int x)
NBGPU_SURFACE(2D, y, 0, int x, int y)
NBGPU_SURFACE(3D, y, z, int x, int y, int z)
NBGPU_SURFACE(1DLayered, 0, layer, int x, int layer)
NBGPU_SURFACE(2DLayered, y, layer, int x, int y, int layer)
NBGPU_SURFACE(Cubemap, y, face, int x, int y, int face)
NBGPU_SURFACE(CubemapLayered, y, face, int x, int y, int face)

#pragma pop_macro("assert")
#undef NBGPU_MODE
#undef NBGPU_SURFACE
