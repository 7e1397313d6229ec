// Adds up the products of the slices of K, always in the same order. A thread makes one element.
template <typename T>
__global__ void add_slices(const float* parts, T* c, int size, int slices) {
  int index = gpu::global_idx().x;
  if (index >= size) return;
  float total = 0;
#pragma unroll 8
  for (int slice = 0; slice < slices; slice++) total += parts[slice * size + index];
  c[index] = T(total);
}
