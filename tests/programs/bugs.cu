// One bug for each argument. A report must blame the line that ends with the argument's name in a comment.
#include <cassert>
#include <cstdio>
#include <cstdlib>
#include <cstring>

__constant__ float weights[4];
float global_array[10];

namespace {
template <typename T>
__global__ void scale(T* x, int count) {
  if (threadIdx.x < count) x[threadIdx.x] *= 2;  // overrun, overrun_inside, late_overrun, uninitialized
}
}  // namespace

__global__ void reverse(float* x) {
  __shared__ float tile[2][4];
  tile[threadIdx.x / 4][threadIdx.x % 4] = x[threadIdx.x];
  x[threadIdx.x] = tile[1 - threadIdx.x / 4][threadIdx.x % 4];  // race
}

int recurse(int depth) { return depth < 0 ? 0 : recurse(depth + 1) + 1; }  // recursion

int use_streams(const char* bug, float* device, bool is_fixed) {
  auto is = [&](const char* name) { return !strcmp(bug, name); };
  cudaStream_t first, second;
  cudaEvent_t event;
  float* pinned;
  cudaStreamCreate(&first);
  cudaStreamCreateWithFlags(&second, is("non_blocking_streams") && !is_fixed ? cudaStreamNonBlocking : 0);
  cudaEventCreate(&event);
  cudaMallocHost(&pinned, 1 << 16);
  memset(pinned, 0, 1 << 16);
  if (is("two_streams")) {
    scale<<<1, 64, 0, first>>>(device, 64);
    cudaEventRecord(event, first);
    scale<<<1, 32, 0, second>>>(device + 64, 32);
    if (is_fixed) cudaStreamWaitEvent(second, event);
    cudaMemcpyAsync(pinned, device + 60, 32, cudaMemcpyDeviceToHost, second);  // two_streams
  }
  if (is("non_blocking_streams")) {
    cudaMemset(device, 0, 400);
    scale<<<1, 1, 0, second>>>(device, 1);
  }
  if (is("wrong_wait_streams")) {
    float* large;
    cudaMallocManaged(&large, 1 << 16);
    memset(large, 0, 1 << 16);
    scale<<<1, 1024, 0, first>>>(large + 1500, 1024);
    large[4096] = 1;
    cudaStreamSynchronize(is_fixed ? first : second);
    return large[2000];  // wrong_wait_streams
  }
  if (is("early_refill_streams")) {
    cudaMemcpyAsync(device, pinned + 1024, 400, cudaMemcpyHostToDevice, first);
    cudaEventRecord(event, first);
    pinned[0] = pinned[1024];
    cudaEventSynchronize(event);
    cudaMemcpyAsync(device, pinned + 1024, 400, cudaMemcpyHostToDevice, first);
    if (is_fixed) cudaEventRecord(event, first);
    cudaEventSynchronize(event);
    pinned[1030] = 1;  // early_refill_streams
  }
  if (is("captured_streams")) {
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    cudaStreamBeginCapture(first, cudaStreamCaptureModeGlobal);
    cudaMemsetAsync(device, 0, 400, first);
    cudaEventRecord(event, first);
    cudaStreamWaitEvent(second, event);
    scale<<<1, 32, 0, first>>>(device, 32);
    scale<<<1, 32, 0, second>>>(device + 31 + is_fixed, 32);
    cudaEventRecord(event, second);
    cudaStreamWaitEvent(first, event);
    scale<<<1, 64, 0, first>>>(device, 64);
    cudaStreamEndCapture(first, &graph);
    cudaGraphInstantiate(&executable, graph);
    for (cudaStream_t stream : {first, second, cudaStream_t()}) cudaGraphLaunch(executable, stream);
  }
  return cudaDeviceSynchronize();
}

__global__ void wait_for(volatile int* flag) { while (!*flag) {} }  // waits_for_host

__global__ void paint(cudaSurfaceObject_t surface) { surf1Dwrite(1, surface, threadIdx.x * sizeof(int)); }  // off_surface

void paint_row(int width, int threads) {
  cudaResourceDesc resource = {cudaResourceTypeArray};
  cudaChannelFormatDesc format = cudaCreateChannelDesc<int>();
  cudaSurfaceObject_t surface;
  cudaMallocArray(&resource.res.array.array, &format, width, 0, cudaArraySurfaceLoadStore);
  cudaCreateSurfaceObject(&surface, &resource);
  paint<<<1, threads>>>(surface);
}

int main(int argc, char** argv) {
  auto is = [&](const char* name) { return !strcmp(argv[1], name); };
  float host[100] = {}, small[10], *heap = new float[10], *device, *fresh;
  cudaMalloc(&device, sizeof host);
  cudaMalloc(&fresh, sizeof host);
  cudaMemcpy(device, host, sizeof host, cudaMemcpyHostToDevice);
  puts("started");

  if (is("overrun")) scale<<<1, 128>>>(device, 128);
  if (is("overrun_inside")) scale<<<1, 64>>>(device + 50, 64);
  for (int i = 0; is("late_overrun") && i < 10; ++i) scale<<<1, 128>>>(device, i < 9 ? 100 : 101);
  for (int i = 0; is("use_after_free") && i < 10; ++i) scale<<<1, 1>>>(device, 1);
  if (is("uninitialized")) scale<<<1, 1>>>(fresh, 1);
  if (is("off_surface")) paint_row(5, 6);
  if (is("race")) reverse<<<1, 8>>>(device);
  if (is("long_copy")) cudaMemcpy(device, host, 404, cudaMemcpyHostToDevice);  // long_copy
  if (is("long_symbol")) cudaMemcpyToSymbol(weights, host, 20);  // long_symbol
  if (is("long_heap")) cudaMemcpy(heap + 1, device, 40, cudaMemcpyDeviceToHost);  // long_heap
  if (is("long_local")) cudaMemcpy(small, device, 44, cudaMemcpyDeviceToHost);  // long_local
  if (is("long_global")) cudaMemcpy(device, global_array, 44, cudaMemcpyHostToDevice);  // long_global
  if (is("direction")) cudaMemcpy(host, device, 4, cudaMemcpyHostToDevice);  // direction
  if (is("host_pointer")) scale<<<1, 1>>>(heap, 1);  // host_pointer
  if (is("device_pointer")) printf("%f", device[3]);  // device_pointer
  if (is("failed_launch")) scale<<<1, 2000>>>(device, 100);  // failed_launch
  if (is("null")) *static_cast<volatile int*>(nullptr) = 1;  // null
  if (is("recursion")) recurse(0);
  assert(!is("assertion"));  // assertion
  if (is("read_error")) return cudaMemcpy(device, host, 404, cudaMemcpyHostToDevice);  // read_error
  if (is("early_managed") || is("early_pinned")) {
    float* both;
    is("early_managed") ? cudaMallocManaged(&both, 4) : cudaMallocHost(&both, 4);
    *both = 1;
    if (is("early_managed")) scale<<<1, 1>>>(both, 1);
    else cudaMemcpyAsync(both, device, 4, cudaMemcpyDeviceToHost);
    return *both;  // early_managed, early_pinned
  }
  if (int* flag; is("waits_for_host")) {
    cudaMallocHost(&flag, 4);
    *flag = 0;
    wait_for<<<1, 1>>>(flag);
    *flag = 1;
  }
  if (strstr(argv[1], "streams")) return use_streams(argv[1], device, argc > 2);
  while (is("endless")) scale<<<1, 1>>>(device, 1);

  cudaFree(device);
  if (is("double_free")) cudaFree(device);  // double_free
  if (is("use_after_free")) scale<<<1, 1>>>(device, 1);  // use_after_free
}
