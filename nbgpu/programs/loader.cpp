// The native half of a program's process, with launches.cpp. It stands in for libcudart, starts `main`, and reports a
// crash. The build defines API as a list of FORWARD(name): the runtime calls that Python implements.

#include <dlfcn.h>
#include <link.h>
#include <malloc.h>
#include <signal.h>
#include <sys/prctl.h>
#include <ucontext.h>
#include <unistd.h>
#include <unwind.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

// `loader.py` has the same layouts.
struct HostFrame { uintptr_t offset, top; };  // The call's place in the program, and the frame's highest address.
struct Stack { uintptr_t depth; HostFrame frames[32]; };
struct Crash { uintptr_t signal, address, is_device_memory, stack_used_bytes; Stack stack; };

namespace {

struct Range { uintptr_t start, size_bytes; };

class Ranges {
 public:
  void add(uintptr_t start, uintptr_t size_bytes) {
    std::lock_guard<std::mutex> guard(mutex_);
    sizes_.erase(sizes_.lower_bound(start), sizes_.lower_bound(start + size_bytes));
    sizes_[start] = size_bytes;
  }
  void remove(uintptr_t start) {
    std::lock_guard<std::mutex> guard(mutex_);
    sizes_.erase(start);
  }
  Range around(uintptr_t address) {
    std::lock_guard<std::mutex> guard(mutex_);
    return around_unlocked(address);
  }
  Range around_unlocked(uintptr_t address) const {
    auto next = sizes_.upper_bound(address);
    if (next == sizes_.begin()) return {};
    auto [start, size_bytes] = *--next;
    return address - start < size_bytes ? Range{start, size_bytes} : Range{};
  }

 private:
  std::mutex mutex_;
  std::map<uintptr_t, uintptr_t> sizes_;
};

// Never destroyed: other threads may still allocate while the process exits.
Ranges& host_heap = *new Ranges;
Ranges& device_memory = *new Ranges;
const char* program_path;
Range program;
uintptr_t stack_top, caller_of_main;
thread_local const Stack* stack_at_entry;  // Set where the stack was read before Python's frames were on it.
int crash_file;
bool (*lifts_protection)(uintptr_t address);

void* remember(void* block, size_t size_bytes) {
  if (block) host_heap.add(uintptr_t(block), size_bytes);
  return block;
}

void* zeroed(void* block, size_t size_bytes) {
  constexpr size_t largest_reused = 32 << 20;  // glibc maps fresh pages for a larger block.
  return size_bytes <= largest_reused ? memset(block, 0, size_bytes) : block;
}

int find_program(dl_phdr_info* library, size_t, void*) {
  if (strcmp(library->dlpi_name, program_path)) return 0;
  program.start = library->dlpi_addr;
  for (int i = 0; i < library->dlpi_phnum; ++i) {
    auto& segment = library->dlpi_phdr[i];
    if (segment.p_type == PT_LOAD) program.size_bytes = segment.p_vaddr + segment.p_memsz;
  }
  return 1;
}

_Unwind_Reason_Code visit_frame(_Unwind_Context* context, void* result) {
  Stack& stack = *static_cast<Stack*>(result);
  // The unwinder gives a frame's top only once it has reached the caller.
  if (stack.depth && !stack.frames[stack.depth - 1].top) stack.frames[stack.depth - 1].top = _Unwind_GetCFA(context);
  bool is_past_main = _Unwind_GetRegionStart(context) == caller_of_main;
  if (stack.depth == std::size(stack.frames) || is_past_main) return _URC_END_OF_STACK;
  int is_exact = 0;
  uintptr_t offset = _Unwind_GetIPInfo(context, &is_exact) - program.start;
  if (offset < program.size_bytes) stack.frames[stack.depth++] = {offset - !is_exact, 0};
  return _URC_NO_REASON;
}

}  // namespace

extern "C" {

// The dynamic linker asks each resolver for its function's address, so no signature is repeated here.
#define FORWARD(name)                                      \
  void* nbgpu_##name;                                      \
  void* nbgpu_resolve_##name() { return nbgpu_##name; }    \
  void name() __attribute__((ifunc("nbgpu_resolve_" #name)));
API

// It returns a struct, which each platform does in a way of its own.
struct ChannelFormat {
  int x, y, z, w, kind;
};
ChannelFormat cudaCreateChannelDesc(int x, int y, int z, int w, int kind) { return {x, y, z, w, kind}; }

// The linker sends the program's own allocations here, so that a copy's host side has known bounds. They start
// as zeros, as they mostly do in a fresh process, and not as what Python has left in the heap.
void* __wrap_malloc(size_t size) { return remember(calloc(1, size), size); }
void* __wrap_calloc(size_t count, size_t size) { return remember(calloc(count, size), count * size); }
void* __wrap__Znwm(size_t size) { return remember(zeroed(operator new(size), size), size); }
void* __wrap__Znam(size_t size) { return remember(zeroed(operator new[](size), size), size); }
void __wrap_free(void* block) { host_heap.remove(uintptr_t(block)), free(block); }
void __wrap__ZdlPv(void* block) { host_heap.remove(uintptr_t(block)), operator delete(block); }
void __wrap__ZdaPv(void* block) { host_heap.remove(uintptr_t(block)), operator delete[](block); }
void __wrap__ZdlPvm(void* block, size_t) { __wrap__ZdlPv(block); }
void __wrap__ZdaPvm(void* block, size_t) { __wrap__ZdaPv(block); }
void* __wrap_realloc(void* block, size_t size) {
  host_heap.remove(uintptr_t(block));
  return remember(realloc(block, size), size);
}

Range nbgpu_heap_block(uintptr_t address) { return host_heap.around(address); }
void nbgpu_add_device_memory(uintptr_t start, size_t size_bytes) { device_memory.add(start, size_bytes); }
void nbgpu_remove_device_memory(uintptr_t start) { device_memory.remove(start); }

Range nbgpu_program() {
  if (!program.start) dl_iterate_phdr(find_program, nullptr);
  return program;
}

void nbgpu_stack(Stack* stack) {
  nbgpu_program();
  if (stack_at_entry) *stack = *stack_at_entry;
  else _Unwind_Backtrace(visit_frame, stack);
}

// After a crash the heap may be ruined, Python's too. So this writes plain numbers for the parent process to explain.
static void handle_signal(int signal, siginfo_t* info, void* context) {
  if (signal == SIGSEGV && info->si_code == SEGV_ACCERR && lifts_protection(uintptr_t(info->si_addr))) return;
  ::signal(signal, SIG_DFL);
  Crash crash{uintptr_t(signal), uintptr_t(info->si_addr)};
  crash.is_device_memory = device_memory.around_unlocked(crash.address).start != 0;
#ifdef __x86_64__
  // x86 does not give an address that is too wide to be valid, as the simulator's are. It is still in a register.
  if (info->si_code == SI_KERNEL) {
    for (greg_t value : static_cast<ucontext_t*>(context)->uc_mcontext.gregs) {
      crash.is_device_memory |= device_memory.around_unlocked(value).start != 0;
    }
    crash.address = UINTPTR_MAX;
  }
#endif
  crash.stack_used_bytes = stack_top - crash.address;
  nbgpu_stack(&crash.stack);
  (void)!write(crash_file, &crash, sizeof crash);
  fflush_unlocked(stdout);
  raise(signal);
}

// Does not return. `finish` runs after the program's own exit handlers and destructors.
void nbgpu_run(const char* path, int argc, char** argv, int report_file, void (*finish)(),
               bool (*on_protected_access)(uintptr_t)) {
  lifts_protection = on_protected_access;
  program_path = path, crash_file = report_file, stack_top = uintptr_t(__builtin_frame_address(0));
  caller_of_main = uintptr_t(&nbgpu_run);
  program_invocation_name = argv[0], program_invocation_short_name = basename(argv[0]);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  static char output_buffer[1 << 16], signal_stack[1 << 20];
  setvbuf(stdout, output_buffer, _IOLBF, sizeof output_buffer);

  stack_t spare{signal_stack, 0, sizeof signal_stack};
  sigaltstack(&spare, nullptr);
  struct sigaction action{};
  action.sa_sigaction = handle_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (int signal : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigaction(signal, &action, nullptr);

  atexit(finish);
  void* library = dlopen(path, RTLD_NOW);
  if (!library) {
    fprintf(stderr, "%s\n", dlerror());
    exit(127);
  }
  exit(reinterpret_cast<int (*)(int, char**, char**)>(dlsym(library, "main"))(argc, argv, environ));
}

}  // extern "C"
