// Uses each part of the runtime API, and checks the results itself. It also passes under NVIDIA's own runtime.
#include <cuda.h>

#include <algorithm>
#include <cassert>
#include <cstdio>
#include <cstring>

#define CHECK(call) assert((call) == cudaSuccess)
constexpr int count = 100;

__constant__ int step[2] = {1, 2};
__device__ int launches;
#ifdef MANAGED
__managed__ int total = 5;
#endif

struct Span { char tag; int* data; int count; };
struct Link { Link* next; int value; };

template <int Which>
__global__ void add_step(Span span) {
  if (threadIdx.x < span.count) span.data[threadIdx.x] += step[Which];
  if (threadIdx.x == 0) atomicAdd(&launches, 1);
}

__global__ void copy_from_before(int* end) { end[0] = end[-1]; }

__global__ void rotate(int* values) {
  extern __shared__ int staged[];
  staged[threadIdx.x] = values[threadIdx.x];
  __syncthreads();
  values[threadIdx.x] = staged[(threadIdx.x + 1) % blockDim.x];
}

__global__ void greet() { printf("from the kernel\n"); }

int first_of(const int* device) {
  int value;
  CHECK(cudaMemcpy(&value, device, sizeof value, cudaMemcpyDefault));
  return value;
}

void use_symbols_and_launches(int* device) {
  int ten = 10, seen;
  CHECK(cudaMemset(device, 0, count * sizeof(int)));
  CHECK(cudaMemcpyToSymbol(step, &ten, sizeof ten, sizeof(int)));
  Span span{'a', device, count};
  add_step<0><<<1, 128>>>(span);
  void* arguments[] = {&span};
  CHECK(cudaLaunchKernel(add_step<1>, 1, 128, arguments));
  CHECK(cudaLaunchCooperativeKernel(add_step<1>, 1, 128, arguments));
  cudaLaunchConfig_t configuration{1, 128};
  CHECK(cudaLaunchKernelEx(&configuration, add_step<0>, span));
  CHECK(cudaMemcpyFromSymbol(&seen, launches, sizeof seen));
  assert(seen == 4 && first_of(device + count - 1) == 22);

  CHECK(cudaMemset(device, 0, sizeof(int)));
  copy_from_before<<<1, 1>>>(device + 1);
  CHECK(cudaFuncSetAttribute(rotate, cudaFuncAttributeMaxDynamicSharedMemorySize, 60000));
  rotate<<<1, 3, 60000>>>(device);
  assert(first_of(device) == 0 && first_of(device + 1) == 22 && first_of(device + 2) == 0);
}

void use_rows() {
  char rows[3][5] = {"abcd", "efgh", "ijkl"}, back[3][5] = {}, *device;
  size_t pitch;
  CHECK(cudaMallocPitch(&device, &pitch, 4, 3));
  CHECK(cudaMemcpy2D(device, pitch, rows, 5, 4, 3, cudaMemcpyHostToDevice));
  CHECK(cudaMemset2D(device + 1, pitch, '-', 2, 2));
  cudaMemcpy3DParms box{};
  box.srcPtr = make_cudaPitchedPtr(device, pitch, 4, 1), box.dstPtr = make_cudaPitchedPtr(back, 5, 4, 1);
  box.extent = make_cudaExtent(4, 1, 3), box.kind = cudaMemcpyDeviceToHost;
  CHECK(cudaMemcpy3D(&box));
  assert(!strcmp(back[0], "a--d") && !strcmp(back[1], "e--h") && !strcmp(back[2], "ijkl"));
  CHECK(cudaFree(device));
}

void use_streams_and_graphs(int* device) {
  int* pinned;
  cudaStream_t first, second;
  cudaEvent_t fork, join;
  CHECK(cudaMallocHost(&pinned, sizeof(int)));
  CHECK(cudaStreamCreate(&first));
  CHECK(cudaStreamCreateWithFlags(&second, cudaStreamNonBlocking));
  CHECK(cudaEventCreate(&fork));
  CHECK(cudaEventCreateWithFlags(&join, cudaEventDisableTiming));
  auto enqueue = [&] {
    CHECK(cudaMemcpyAsync(device, pinned, sizeof(int), cudaMemcpyHostToDevice, first));
    CHECK(cudaEventRecord(fork, first));
    CHECK(cudaStreamWaitEvent(second, fork));
    add_step<0><<<1, 1, 0, second>>>({'b', device, 1});
    CHECK(cudaEventRecord(join, second));
    CHECK(cudaStreamWaitEvent(first, join));
    CHECK(cudaMemcpyAsync(pinned, device, sizeof(int), cudaMemcpyDeviceToHost, first));
    CHECK(cudaLaunchHostFunc(first, [](void* value) { *static_cast<int*>(value) *= 2; }, pinned));
  };
  *pinned = 1;
  enqueue();
  while (cudaStreamQuery(first) == cudaErrorNotReady) continue;
  assert(*pinned == 4);

  cudaGraph_t graph;
  cudaGraphExec_t executable;
  CHECK(cudaStreamBeginCapture(first, cudaStreamCaptureModeGlobal));
  enqueue();
  CHECK(cudaStreamEndCapture(first, &graph));
  CHECK(cudaGraphInstantiate(&executable, graph));
  for (int i = 0; i < 2; ++i) CHECK(cudaGraphLaunch(executable, first));
  CHECK(cudaStreamSynchronize(first));
  assert(*pinned == 22);

  cudaGraphNode_t fill, add;
  Span span{'c', device, 1};
  void* arguments[] = {&span};
  cudaMemsetParams filling{device, 0, 1000, sizeof(int), 1, 1};
  cudaKernelNodeParams adding{reinterpret_cast<void*>(add_step<0>), 1, 1, 0, arguments};
  CHECK(cudaGraphCreate(&graph, 0));
  CHECK(cudaGraphAddMemsetNode(&fill, graph, nullptr, 0, &filling));
  CHECK(cudaGraphAddKernelNode(&add, graph, &fill, 1, &adding));
  CHECK(cudaGraphInstantiate(&executable, graph));
  CHECK(cudaGraphLaunch(executable, first));
  assert(first_of(device) == 1001);

  add_step<0><<<1, 1>>>({'d', pinned, 1});
  CHECK(cudaDeviceSynchronize());
  assert(*pinned == 23);
  CHECK(cudaFreeHost(pinned));
  CHECK(cudaStreamDestroy(second));
}

void use_graph_memory(int* device) {
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  cudaGraphNode_t allocate, copy, add, fill, listed[4];
  cudaMemAllocNodeParams allocating{{cudaMemAllocationTypePinned, {}, {cudaMemLocationTypeDevice}}, nullptr, 0, 4};
  CHECK(cudaGraphCreate(&graph, 0));
  CHECK(cudaGraphAddMemAllocNode(&allocate, graph, nullptr, 0, &allocating));
  Span span{'e', static_cast<int*>(allocating.dptr), 1};
  void* arguments[] = {&span};
  cudaKernelNodeParams adding{reinterpret_cast<void*>(add_step<0>), 1, 1, 0, arguments};
  cudaMemsetParams filling{span.data, 0, 7, sizeof(int), 1, 1};
  // The nodes are added in the opposite order to that in which they run.
  CHECK(cudaGraphAddMemcpyNode1D(&copy, graph, &allocate, 1, device, span.data, 4, cudaMemcpyDeviceToDevice));
  CHECK(cudaGraphAddKernelNode(&add, graph, &allocate, 1, &adding));
  CHECK(cudaGraphAddMemsetNode(&fill, graph, &allocate, 1, &filling));
  cudaGraphNode_t earlier[] = {fill, add}, later[] = {add, copy};
  CHECK(cudaGraphAddDependencies(graph, earlier, later, nullptr, 2));
  size_t node_count = 4;
  CHECK(cudaGraphGetNodes(graph, listed, &node_count));
  assert(std::count(listed, listed + node_count, add) == 1);
  CHECK(cudaGraphInstantiate(&executable, graph));
  for (int i = 0; i < 2; ++i) {
    CHECK(cudaGraphLaunch(executable, nullptr));
    assert(first_of(device) == 8 && first_of(span.data) == 8);
    CHECK(cudaFree(span.data));
  }

  cudaStream_t stream;
  CHECK(cudaStreamCreate(&stream));
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  CHECK(cudaMallocAsync(&span.data, 4, stream));
  CHECK(cudaMemcpyAsync(span.data, device, 4, cudaMemcpyDeviceToDevice, stream));
  add_step<0><<<1, 1, 0, stream>>>(span);
  CHECK(cudaMemcpyAsync(device, span.data, 4, cudaMemcpyDeviceToDevice, stream));
  CHECK(cudaFreeAsync(span.data, stream));
  CHECK(cudaStreamEndCapture(stream, &graph));
  CHECK(cudaGraphInstantiate(&executable, graph));
  for (int i = 0; i < 3; ++i) CHECK(cudaGraphLaunch(executable, stream));
  assert(first_of(device) == 11);
}

void use_pools_and_other_nodes() {
  cudaMemPool_t pool;
  cudaMemPoolProps properties{cudaMemAllocationTypePinned, {}, {cudaMemLocationTypeDevice}};
  uint64_t threshold = 1ull << 40, seen;
  int *values, *pinned;
  CHECK(cudaMemPoolCreate(&pool, &properties));
  CHECK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
  CHECK(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &seen));
  CHECK(cudaMallocFromPoolAsync(&values, 32, pool, nullptr));
  CHECK(cudaMemsetAsync(values, 0, 32));
  CHECK(cudaMemset3DAsync(make_cudaPitchedPtr(values, 8, 4, 2), 1, make_cudaExtent(4, 1, 2)));
  assert(seen == threshold && first_of(values + 2) == 0 && first_of(values + 4) == 0x01010101);

  cudaGraph_t graph;
  cudaGraphExec_t executable;
  cudaGraphNode_t wait, in, out, record;
  cudaEvent_t before, after;
  CHECK(cudaMallocHost(&pinned, sizeof(int)));
  CHECK(cudaEventCreate(&before));
  CHECK(cudaEventCreate(&after));
  CHECK(cudaGraphCreate(&graph, 0));
  CHECK(cudaGraphAddEventWaitNode(&wait, graph, nullptr, 0, before));
  CHECK(cudaGraphAddMemcpyNodeToSymbol(&in, graph, &wait, 1, launches, values + 2, 4, 0, cudaMemcpyDeviceToDevice));
  CHECK(cudaGraphAddMemcpyNodeFromSymbol(&out, graph, &in, 1, pinned, launches, 4, 0, cudaMemcpyDeviceToHost));
  CHECK(cudaGraphAddEventRecordNode(&record, graph, &out, 1, after));
  CHECK(cudaGraphInstantiate(&executable, graph));
  CHECK(cudaGraphExecMemcpyNodeSetParamsToSymbol(executable, in, launches, values, 4, 0, cudaMemcpyDeviceToDevice));
  CHECK(cudaEventRecord(before));
  CHECK(cudaGraphLaunch(executable, nullptr));
  CHECK(cudaEventSynchronize(after));
  assert(*pinned == 0x01010101);
  CHECK(cudaFreeAsync(values, nullptr));
  CHECK(cudaMemPoolDestroy(pool));
}

__global__ void add(int* values, int length, int amount) {
  if (threadIdx.x < length) values[threadIdx.x] += amount;
}

// On a GPU, most of these launches are repeats that bypass Python.
void use_repeated_launches(int* device) {
  cudaStream_t stream;
  cudaGraph_t graph;
  CHECK(cudaStreamCreate(&stream));
  CHECK(cudaMemset(device, 0, count * sizeof(int)));
  for (int i = 0; i < 20; ++i) add<<<1, 32, 0, stream>>>(device + i % 2 * 50, 1 + i % 2, i);
  assert(first_of(device) == 90 && first_of(device + 1) == 0 && first_of(device + 51) == 100);
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  add<<<1, 32, 0, stream>>>(device, 1, 5);
  CHECK(cudaStreamEndCapture(stream, &graph));
  assert(first_of(device) == 90);
}

__global__ void allocate_much(int* result) {
  void* volatile block = malloc(16 << 20);
  *result = block != nullptr;
}

void use_a_larger_heap(int* device) {
  int kilohertz;
  CHECK(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, 0));
  assert(kilohertz > 500'000 && kilohertz < 4'000'000);
  cudaFuncCache preference;
  CHECK(cudaDeviceSetCacheConfig(cudaFuncCachePreferShared));
  CHECK(cudaDeviceGetCacheConfig(&preference));
  assert(preference == cudaFuncCachePreferShared);
  CHECK(cudaDeviceSetLimit(cudaLimitMallocHeapSize, 64 << 20));
  allocate_much<<<1, 1>>>(device);
  assert(first_of(device) == 1);
}

void use_device_facts() {
  cudaDeviceProp properties;
  cudaFuncAttributes attributes;
  int sm_count, blocks, grid_size, block_size;
  CHECK(cudaGetDeviceProperties(&properties, 0));
  CHECK(cudaDeviceGetAttribute(&sm_count, cudaDevAttrMultiProcessorCount, 0));
  CHECK(cudaFuncGetAttributes(&attributes, rotate));
  CHECK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, greet, 256, 0));
  CHECK(cudaOccupancyMaxPotentialBlockSize(&grid_size, &block_size, greet));
  size_t room;
  int fitting[2];
  CHECK(cudaOccupancyAvailableDynamicSMemPerBlock(&room, greet, 6, 64));
  for (int i : {0, 1}) CHECK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(fitting + i, greet, 64, room + i * 2048));
  assert(fitting[0] >= 5 && fitting[1] < 6);
  assert(sm_count == properties.multiProcessorCount && blocks * 256 == properties.maxThreadsPerMultiProcessor);
  assert(attributes.maxDynamicSharedSizeBytes == 60000 && grid_size * block_size == sm_count * blocks * 256);
  assert(properties.warpSize == 32 && properties.sharedMemPerBlock == 48 << 10 && properties.maxGridSize[2] == 65535);
  printf("%d.%d, %d SMs\n", properties.major, properties.minor, sm_count);
}

__global__ void store_tile(const __grid_constant__ CUtensorMap map) {
#if __CUDA_ARCH__ >= 900
  __shared__ alignas(128) int tile[2][4];
  for (int i = 0; i < 8; ++i) tile[i / 4][i % 4] = i + 1;
  asm volatile(
      "fence.proxy.async; cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {4, 1}], [%1];"
      "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::"l"(&map), "r"(unsigned(__cvta_generic_to_shared(tile)))
      : "memory");
#endif
}

void use_tensor_maps(int* device) {
  int major;
  CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
  if (major < 9) return;
  decltype(&cuTensorMapEncodeTiled) encode;
  CHECK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", reinterpret_cast<void**>(&encode), 12000, 0));
  CUtensorMap map;
  cuuint64_t shape[] = {8, 3}, strides[] = {12 * sizeof(int)};
  cuuint32_t box[] = {4, 2}, steps[] = {1, 1};
  assert(!encode(&map, CU_TENSOR_MAP_DATA_TYPE_INT32, 2, device + 4, shape, strides, box, steps, {}, {}, {}, {}));
  store_tile<<<1, 1>>>(map);
  assert(first_of(device + 4 + 12 + 4) == 1 && first_of(device + 4 + 2 * 12 + 7) == 8);
}

#ifdef MANAGED
__global__ void add_links(const Link* link) {
  for (; link; link = link->next) total += link->value;
}

void use_managed_memory() {
  Link* list = nullptr;
  for (int value : {10, 20, 30}) {
    Link* link;
    CHECK(cudaMallocManaged(&link, sizeof(Link)));
    *link = {list, value};
    list = link;
  }
  total += 1;
  add_links<<<1, 1>>>(list);
  CHECK(cudaDeviceSynchronize());
  assert(total == 66);
}
#endif

int main() {
  int* device;
  CHECK(cudaMalloc(&device, count * sizeof(int)));
  use_a_larger_heap(device);
  use_symbols_and_launches(device);
  use_rows();
  use_tensor_maps(device);
  use_streams_and_graphs(device);
  use_graph_memory(device);
  use_pools_and_other_nodes();
  use_repeated_launches(device);
  use_device_facts();
#ifdef MANAGED
  use_managed_memory();
#endif
  greet<<<1, 1>>>();
  CHECK(cudaDeviceSynchronize());
  puts("from the host");
}
