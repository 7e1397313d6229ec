// Each kind of texture resource, surfaces, and each copy to and from a CUDA array. It checks itself, and passes under nvcc too.
#include <cassert>
#include <cstdio>
#include <numeric>
#include <vector>

enum Call { fetch, line, plane, volume, layers, cube };
__global__ void read(cudaTextureObject_t texture, Call call, float x, float y, float z, float* result) {
  *result = call == fetch    ? tex1Dfetch<float>(texture, x)
            : call == line   ? tex1D<float>(texture, x)
            : call == plane  ? tex2D<float>(texture, x, y)
            : call == volume ? tex3D<float>(texture, x, y, z)
            : call == cube   ? texCubemap<float>(texture, x, y, z)
                             : tex2DLayered<float>(texture, x, y, z);
}
__global__ void fill(float* rows, size_t pitch) { rows[threadIdx.y * pitch + threadIdx.x] = 10 * threadIdx.y + threadIdx.x; }

__global__ void use_surfaces(cudaSurfaceObject_t image, cudaSurfaceObject_t stack) {
  surf2Dwrite(surf2Dread<float>(image, 100, -1, cudaBoundaryModeClamp), image, 0, 2);
  surf2Dwrite(surf2Dread<float>(image, 16, 0, cudaBoundaryModeZero), image, 4, 2);
  surf2Dwrite(-1.0f, image, 0, 3, cudaBoundaryModeZero);
  surf2Dwrite(-2.0f, image, 20, 5, cudaBoundaryModeClamp);
  float value;
  surf2DLayeredread(&value, stack, 4, 2, 1);
  surf2DLayeredwrite(value + 100, stack, 12, 0, 1);
}

float at(cudaTextureObject_t texture, Call call, float x, float y = 0, float z = 0, cudaStream_t stream = nullptr) {
  static float* result;
  if (!result) cudaMallocHost(&result, sizeof(float));
  read<<<1, 1, 0, stream>>>(texture, call, x, y, z, result);
  cudaStreamSynchronize(stream);
  return *result;
}

cudaTextureObject_t create(cudaResourceDesc resource, cudaTextureDesc sampler = {}) {
  cudaTextureObject_t texture;
  assert(cudaCreateTextureObject(&texture, &resource, &sampler, nullptr) == cudaSuccess);
  return texture;
}

cudaTextureObject_t create(cudaArray_t array, cudaTextureDesc sampler = {}) {
  cudaResourceDesc resource = {cudaResourceTypeArray};
  resource.res.array.array = array;
  return create(resource, sampler);
}

cudaArray_t filled(cudaExtent extent, unsigned flags, float* numbers) {
  cudaArray_t array;
  cudaChannelFormatDesc format = cudaCreateChannelDesc<float>();
  cudaMalloc3DArray(&array, &format, extent, flags);
  cudaMemcpy3DParms in = {};
  in.srcPtr = {numbers, extent.width * sizeof(float), extent.width, extent.height}, in.dstArray = array;
  in.extent = {extent.width, extent.height, extent.depth ? extent.depth : 1}, in.kind = cudaMemcpyHostToDevice;
  cudaMemcpy3D(&in);
  return array;
}

cudaSurfaceObject_t surface_over(cudaArray_t array) {
  cudaSurfaceObject_t surface;
  cudaResourceDesc resource = {cudaResourceTypeArray};
  resource.res.array.array = array;
  assert(cudaCreateSurfaceObject(&surface, &resource) == cudaSuccess);
  return surface;
}

int main() {
  std::vector<float> numbers(24), back(24);
  std::iota(numbers.begin(), numbers.end(), 0);
  cudaChannelFormatDesc format = cudaCreateChannelDesc<float>(), found;
  cudaTextureDesc blending = {{cudaAddressModeBorder, cudaAddressModeClamp}, cudaFilterModeLinear};
  blending.borderColor[0] = 100;

  // A texture sees the copies that come after it was made, on any stream.
  cudaArray_t image, other, row, box;
  cudaMallocArray(&image, &format, 4, 3);
  cudaTextureObject_t sharp = create(image), smooth = create(image, blending);
  cudaMemcpy2DToArray(image, 0, 0, numbers.data(), 32, 16, 3, cudaMemcpyHostToDevice);
  assert(at(sharp, plane, 3, 2) == 19 && at(smooth, plane, 1, 1) == 4.5f && at(smooth, plane, 0, -5) == 50);
  cudaStream_t stream;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  cudaMemcpy2DToArrayAsync(image, 8, 1, &numbers[5], 4, 4, 2, cudaMemcpyHostToDevice, stream);
  assert(at(sharp, plane, 2, 2, 0, stream) == 6 && at(sharp, plane, 1, 2, 0, stream) == 17);
  cudaMemcpyToArray(image, 12, 0, &numbers[20], 8, cudaMemcpyHostToDevice);
  assert(at(sharp, plane, 3, 0) == 20 && at(sharp, plane, 0, 1) == 21);

  cudaMallocArray(&other, &format, 2, 2);
  cudaMemcpy2DArrayToArray(other, 0, 0, image, 4, 1, 8, 2);
  cudaMemcpy2DFromArray(back.data(), 8, other, 0, 0, 8, 2, cudaMemcpyDeviceToHost);
  cudaMemcpyFromArray(&back[4], image, 12, 0, 8, cudaMemcpyDeviceToHost);
  assert(back[0] == 9 && back[1] == 5 && back[2] == 17 && back[3] == 6 && back[4] == 20 && back[5] == 21);

  unsigned char bytes[] = {0, 51, 102, 255};
  cudaChannelFormatDesc byte_format = cudaCreateChannelDesc<unsigned char>();
  cudaMallocArray(&row, &byte_format, 4);
  cudaMemcpy2DToArray(row, 0, 0, bytes, 4, 4, 1, cudaMemcpyHostToDevice);
  cudaTextureDesc repeating = {{cudaAddressModeWrap}, cudaFilterModePoint, cudaReadModeNormalizedFloat};
  repeating.normalizedCoords = 1;
  assert(at(create(row, repeating), line, -0.7f) == 0.2f);
  cudaGetChannelDesc(&found, row);
  assert(found.x == 8 && found.y == 0 && found.f == cudaChannelFormatKindUnsigned);

  for (unsigned flags : {0, cudaArrayLayered}) {
    box = filled({4, 3, 2}, flags, numbers.data());
    cudaMemcpy3DParms out = {};
    assert(at(create(box), flags ? layers : volume, 1, 2, 1) == 21);
    out.srcArray = box, out.srcPos = {1, 1, 1}, out.dstPtr = {back.data(), 8, 2, 2}, out.extent = {2, 2, 1};
    out.kind = cudaMemcpyDeviceToHost;
    cudaMemcpy3D(&out);
    assert(back[0] == 17 && back[3] == 22);
  }

  cudaTextureObject_t sky = create(filled({2, 2, 6}, cudaArrayCubemap, numbers.data()));
  assert(at(sky, cube, 2, 1, -1) == 1 && at(sky, cube, 1, -2, -1) == 15 && at(sky, cube, 1, -1, -2) == 22);

  // A texture sees what a kernel has written through a surface.
  cudaArray_t canvas = filled({4, 3, 0}, cudaArraySurfaceLoadStore, numbers.data());
  cudaArray_t stack = filled({4, 3, 2}, cudaArraySurfaceLoadStore | cudaArrayLayered, numbers.data());
  cudaTextureObject_t painted = create(canvas);
  cudaSurfaceObject_t surface = surface_over(canvas);
  use_surfaces<<<1, 1>>>(surface, surface_over(stack));
  assert(at(painted, plane, 0, 2) == 3 && at(painted, plane, 1, 2) == 0 && at(painted, plane, 3, 2) == -2);
  assert(at(create(stack), layers, 3, 0, 1) == 121);
  cudaDestroySurfaceObject(surface);

  // A texture over ordinary memory sees what kernels write there.
  float* rows;
  size_t pitch_bytes;
  cudaMallocPitch(&rows, &pitch_bytes, 5 * sizeof(float), 3);
  cudaResourceDesc run = {cudaResourceTypeLinear}, pitched = {cudaResourceTypePitch2D};
  run.res.linear = {rows, format, 5 * sizeof(float)};
  pitched.res.pitch2D = {rows, format, 5, 3, pitch_bytes};
  cudaTextureObject_t flat = create(run), rectangle = create(pitched, blending);
  fill<<<1, dim3(5, 3)>>>(rows, pitch_bytes / sizeof(float));
  assert(at(flat, fetch, 4) == 4 && at(flat, fetch, 5) == 0 && at(rectangle, plane, 2.75f, 2) == 17.25f);

  cudaDeviceProp properties;
  cudaGetDeviceProperties(&properties, 0);
  assert(pitch_bytes % properties.texturePitchAlignment == 0 && properties.maxTexture2D[0] >= 65536);
  cudaDestroyTextureObject(sharp);
  cudaDestroyTextureObject(smooth);
  cudaFreeArray(image);
  puts(cudaGetErrorName(cudaGetLastError()));
}
