// For guarded kernels: finds the piece of memory that an address of unknown origin lies in.
// The macros in capitals name the words of `nbgpu_state`, and are defined by the code that compiles this.
#pragma once

using Word = unsigned long long;

struct Range {
  Word start, size_bytes;
};

// The host polls `asked`, answers in `range`, and then sets `answered` to the same number.
struct Mailbox {
  Word asked, address, answered;
  Range range;
};

__device__ volatile Word nbgpu_state[LEARNED + 2 * MOST_LEARNED];

constexpr Word widest_access_bytes = 64;
constexpr Word patience_nanoseconds = 2'000'000'000;  // A profiler may keep the host inside the launch call.

__device__ __forceinline__ Word now() {
  Word nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

__device__ __forceinline__ Range own_block_shared() {
  unsigned size_bytes;
  asm("mov.u32 %0, %%total_smem_size;" : "=r"(size_bytes));
  unsigned start = 0;
#if __CUDA_ARCH__ >= 800
  asm("mov.u32 %0, %%reserved_smem_offset_begin;" : "=r"(start));
  size_bytes += 1024;
#endif
  return {(Word)__cvta_shared_to_generic(start & ~0xffffffu), size_bytes};
}

// Runs with the lock held.
__device__ __forceinline__ Range ask_host(Word address) {
  auto* mailbox = (volatile Mailbox*)nbgpu_state[MAILBOX];
  Word number = mailbox->asked + 1;
  mailbox->address = address;
  __threadfence_system();
  mailbox->asked = number;
  for (Word start = now(); mailbox->answered != number;) {
    if (now() - start > patience_nanoseconds) {
      nbgpu_state[GAVE_UP] = 1;
      return {address, widest_access_bytes};
    }
  }
  __threadfence_system();
  return {mailbox->range.start, mailbox->range.size_bytes};
}

// The top bit of a learned size marks a range in which nothing is valid.
extern "C" __device__ __noinline__ Range nbgpu_find(Word address) {
  const void* pointer = (const void*)address;
  if (__isShared(pointer)) return own_block_shared();
  if (__isLocal(pointer)) {
    Word lowest;
    asm volatile("stacksave.u64 %0;" : "=l"(lowest));
    return {(Word)__cvta_local_to_generic(lowest), nbgpu_state[STACK_TOP] - lowest};
  }
#if __CUDA_ARCH__ >= 900
  if (__isClusterShared(pointer)) return {address, widest_access_bytes};
#endif
  if (__isConstant(pointer) || __isGridConstant(pointer)) return {address, widest_access_bytes};

  Word workspace;  // The driver's own, behind `grid.sync()`.
  asm("{ .reg .b32 high, low; mov.u32 high, %%envreg1; mov.u32 low, %%envreg2; mov.b64 %0, {low, high}; }"
      : "=l"(workspace));
  if (workspace && address - workspace < widest_access_bytes) return {workspace, widest_access_bytes};

  const Range* known = (const Range*)nbgpu_state[KNOWN];
  unsigned low = 0;
  for (unsigned high = nbgpu_state[KNOWN_COUNT]; high - low > 1;) {
    unsigned middle = (low + high) / 2;
    (known[middle].start <= address ? low : high) = middle;
  }
  if (address - known[low].start < known[low].size_bytes) return known[low];

  for (unsigned seen = 0;;) {
    bool has_lock = false;
    if (seen == nbgpu_state[LEARNED_COUNT]) {
      if (nbgpu_state[STOP]) asm volatile("exit;");
      // With no more answers to be had, trust the address, unless others have already proved bad.
      if (nbgpu_state[GAVE_UP] || seen == MOST_LEARNED) return {address, nbgpu_state[FAULTS] ? 0 : widest_access_bytes};
      has_lock = !nbgpu_state[LOCK] && !atomicExch((Word*)&nbgpu_state[LOCK], 1);
    }
    if (has_lock) {
      Range range = ask_host(address);
      Word count = nbgpu_state[LEARNED_COUNT];
      if (count < MOST_LEARNED) {
        nbgpu_state[LEARNED + 2 * count] = range.start;
        nbgpu_state[LEARNED + 2 * count + 1] = range.size_bytes;
        __threadfence();
        nbgpu_state[LEARNED_COUNT] = count + 1;
      }
      __threadfence();
      nbgpu_state[LOCK] = 0;
    }
    for (; seen < nbgpu_state[LEARNED_COUNT]; seen++) {
      __threadfence();
      Word start = nbgpu_state[LEARNED + 2 * seen], size_bytes = nbgpu_state[LEARNED + 2 * seen + 1];
      if (address - start < size_bytes << 1 >> 1) return {start, size_bytes >> 63 ? 0 : size_bytes};
    }
  }
}
