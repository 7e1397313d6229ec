// The native part of `<<<...>>>`. A launch goes to Python, which may allow repeats of it: launches that are known to be
// safe with no guards. Those go straight to the driver, so a program's timing loop runs as it does with libcudart.
// The build appends this file to loader.cpp.

#include <atomic>
#include <cstdint>
#include <cstring>
#include <string>
#include <unordered_map>
#include <vector>

struct Dim { unsigned x, y, z; };
struct Configuration { Dim grid, block; size_t shared_bytes; void* stream; };
// `loader.py` has the same layout. It says where a parameter lies among the packed arguments.
struct ParameterSpan { size_t offset, size_bytes; };
using Launch = int (*)(const void* stub, Dim grid, Dim block, void** arguments, size_t shared_bytes, void* stream);
using DriverCall = int (*)(void*, void*, void*, void*);

namespace {

constexpr size_t most_repeats = 4096;  // Of one kernel.

// A plan's bound call, which launches what its record holds. The record starts with the packed arguments.
struct Repeat {
  char* record;
  std::string content;
  DriverCall call;
  void* operands[4];
};

struct Kernel {
  std::vector<ParameterSpan> parameters;
  std::string mask;                                 // The bits of the packed arguments that a repeat must share.
  std::unordered_map<std::string, Repeat> repeats;  // By those bits and the configuration.
};

// Each thread has plans of its own, so a repeat needs no lock.
struct Thread {
  std::vector<Configuration> pushed;  // A launch's arguments may themselves launch.
  std::unordered_map<const void*, Kernel> kernels;
  uint64_t epoch = 0;
  const void* stub;  // Of the latest launch.
  Configuration configuration;
  std::string packed, key;
};

// Never destroyed: a program's static destructors may launch, and they run after those of a thread's variables.
thread_local Thread& own = *new Thread;
std::atomic<uint64_t> epoch;  // Repeats from an earlier one are void.
Launch launch_in_python;
const volatile uint64_t* attention;

const std::string& key_of(const Kernel& kernel, const char* packed) {
  std::string& key = own.key = kernel.mask;
  for (size_t i = 0; i < key.size(); ++i) key[i] &= packed[i];
  return key.append(reinterpret_cast<const char*>(&own.configuration), sizeof(Configuration));
}

// Returns whether it has launched.
bool try_repeat(void** arguments) {
  if (uint64_t now = epoch; own.epoch != now) own.kernels.clear(), own.epoch = now;
  auto known = own.kernels.find(own.stub);
  if (known == own.kernels.end() || *attention) return false;
  const Kernel& kernel = known->second;
  std::string& packed = own.packed.assign(kernel.mask.size(), 0);
  for (auto [offset, size_bytes] : kernel.parameters) memcpy(&packed[offset], *arguments++, size_bytes);
  auto found = kernel.repeats.find(key_of(kernel, packed.data()));
  if (found == kernel.repeats.end()) return false;
  const auto& [record, content, call, operands] = found->second;
  content.copy(record, content.size());
  packed.copy(record, packed.size());
  return call(operands[0], operands[1], operands[2], operands[3]) == 0;
}

int launch(const void* stub, Dim grid, Dim block, void** arguments, size_t shared_bytes, void* stream) {
  own.stub = stub, own.configuration = {grid, block, shared_bytes, stream};
  if (try_repeat(arguments)) return 0;
  Stack stack{};  // Unwinding through Python's frames would take longer than the launch.
  nbgpu_stack(&stack);
  stack_at_entry = &stack;
  int status = launch_in_python(stub, grid, block, arguments, shared_bytes, stream);
  stack_at_entry = nullptr;
  return status;
}

}  // namespace

extern "C" {

// These three carry `<<<...>>>` from the caller to the kernel's stub.
unsigned __cudaPushCallConfiguration(Dim grid, Dim block, size_t shared_bytes, void* stream) {
  own.pushed.push_back({grid, block, shared_bytes, stream});
  return 0;
}

int __cudaPopCallConfiguration(Dim* grid, Dim* block, size_t* shared_bytes, void** stream) {
  constexpr int missing_configuration = 52;
  if (own.pushed.empty()) return missing_configuration;
  Configuration last = own.pushed.back();
  own.pushed.pop_back();
  *grid = last.grid, *block = last.block, *shared_bytes = last.shared_bytes, *stream = last.stream;
  return 0;
}

int __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return 0;
}

// Returns what the program calls in place of Python's function.
Launch nbgpu_with_repeats(Launch in_python, const volatile uint64_t* attention_word) {
  launch_in_python = in_python, attention = attention_word;
  return launch;
}

// Allows repeats of the launch that this thread has just sent to Python.
void nbgpu_allow_repeats(const ParameterSpan* parameters, size_t count, const char* mask, size_t mask_bytes,
                         char* record, size_t record_bytes, DriverCall call, void* first, void* second, void* third,
                         void* fourth) {
  Kernel& kernel = own.kernels[own.stub];
  if (std::string bits(mask, mask_bytes); bits != kernel.mask || kernel.repeats.size() >= most_repeats) {
    kernel = {{parameters, parameters + count}, bits, {}};
  }
  kernel.repeats[key_of(kernel, record)] = {record, {record, record_bytes}, call, {first, second, third, fourth}};
}

void nbgpu_forget_repeats() { ++epoch; }

}  // extern "C"
