"""Small kernels, each built twice: with a bug where `BAD` is true, and with none."""

import functools

import numpy as np

import nbgpu
from nbgpu import DataRace, KernelFault, KernelWarning, OutOfBounds, UninitializedRead

SYNC = "if (!BAD) __syncthreads();"
WARP_SYNC = "if (!BAD) __syncwarp();"
HELPERS = """
__noinline__ __device__ int deep(const int* x, int n) {  // BUG
  int own[24]; for (int i = 0; i < 24; i++) own[i] = x[i] + n;
  int below = n ? deep(x, n - 1) : 0; return below + own[below % 24]; }  // BUG
__noinline__ __device__ int ping(int n, int* x);
__noinline__ __device__ void bump(volatile int* x) { *x += 1; }  // BUG
__noinline__ __device__ int pong(int n, int* x) { return n ? x[ping(n - 1, x) % 8] + 1 : 0; }  // BUG
__noinline__ __device__ int ping(int n, int* x) { return n ? x[pong(n - 1, x) % 8] + 1 : 0; }  // BUG
"""


def peek_before(atomic):
    return DataRace, 1, 64, f"int seen = BAD ? y[0] : atomicAdd(y, 0); y[1 + t] = {atomic}(y, seen + t + 1);  // BUG"


def locked(first, second, blocks=2):
    """Block 0 has `first` in place of the fence after taking the lock, and the others have `second`."""
    section = """{{ while (atomicCAS(y, 0, 1)) {{}} if (BAD) {{ {} }} else __threadfence();
        y[1] += {}; __threadfence(); atomicExch(y, 0); }}  // BUG\n"""
    return DataRace, blocks, 1, f"if (!b) {section.format(first, 1)} else {section.format(second, 2)}"


def unset(body):
    return UninitializedRead, 1, 1, f"{body}  // BUG"


def divided(statement):
    return KernelFault, 1, 32, f"int d = y[100] + !BAD; {statement}  // BUG"


# The error, the blocks and their threads, and the body. `v` is `s` as volatile, and `w` is `y`.
PLANTED = {
    "volatile_sum": (DataRace, 1, 64, "if (BAD) w[0] += t + 1; else atomicAdd(y, t + 1);  // BUG"),
    "volatile_sum_in_a_warp": (DataRace, 1, 32, "if (BAD) w[0] += t + 1; else atomicAdd(y, t + 1);  // BUG"),
    "volatile_sum_by_blocks": (DataRace, 4, 1, "if (BAD) w[0] += b + 1; else atomicAdd(y, b + 1);  // BUG"),
    "volatile_sum_in_a_helper": (DataRace, 1, 64, "bump(y + (BAD ? 0 : t));"),
    "volatile_maximum": (DataRace, 1, 64, """int own = y[1 + t] + t;
        if (!BAD) atomicMax(y, own); else if (own > w[0]) w[0] = own;  // BUG"""),
    "volatile_histogram": (DataRace, 1, 64, f"""v[t] = 0; __syncthreads(); atomicAdd(s + t * 5 % 16, 1); {SYNC}  // BUG
        y[t] = v[t];  // BUG"""),
    "volatile_winner": (DataRace, 1, 64, "w[BAD ? 0 : t] = t;  // BUG"),
    "volatile_reversal": (DataRace, 1, 64, f"v[t] = t; {SYNC}\n y[t] = v[63 - t];  // BUG"),
    "volatile_broadcast": (DataRace, 1, 64, f"if (!t) v[0] = 7; {SYNC}\n y[t] = t > 31 ? v[0] : 0;  // BUG"),
    "volatile_tree": (DataRace, 1, 128, f"""v[t] = t; __syncthreads();
        for (int gap = 64; gap; gap /= 2) {{ if (t < gap) v[t] += v[t + gap]; {SYNC} }}  // BUG
        if (!t) *y = v[0];"""),
    "volatile_convergence": (DataRace, 1, 64, f"""int left = t + y[0]; do {{ {SYNC} if (!t) v[0] = 0;  // BUG
          __syncthreads(); if (left > 1) left /= 2, v[0] = 1; __syncthreads();
        }} while (v[0]);  // BUG"""),
    "stale_maximum": (DataRace, 1, 64, "y[1 + t] = BAD ? y[0] : atomicMax(y, 0); atomicMax(y, t);  // BUG"),
    "volatile_scan": (DataRace, 1, 64, f"""v[t] = t + 1;
        for (int gap = 1; gap < 64; gap *= 2) {{ __syncthreads(); int before = t >= gap ? v[t - gap] : 0; {SYNC}  // BUG
          v[t] += before; }}  // BUG
        y[t] = v[t];"""),
    "volatile_tile_loop": (DataRace, 1, 64, f"""int sum = 0; for (int i = 0; i < y[100] + 3; i++) {{
          v[t] = t + i; __syncthreads();  // BUG
          sum += v[63 - t]; {SYNC} }}
        y[t] = sum;"""),
    "volatile_beside_a_flag": (DataRace, 1, 64, """if (!t) { v[0] = 5; if (!BAD) __threadfence(); w[0] = 1; }
        if (t == 32) { while (!w[0]) {} y[1] = v[0]; }  // BUG"""),
    "volatile_under_no_fence": (DataRace, 2, 1, """while (atomicCAS(y, 0, 1)) {} __threadfence();
        g = g + b + 1;  // BUG
        if (!BAD) __threadfence(); atomicExch(y, 0);"""),
    "volatile_under_a_narrow_fence": (DataRace, 2, 1, """while (atomicCAS(y, 0, 1)) {} __threadfence();
        g = g + b + 1;  // BUG
        if (BAD) __threadfence_block(); else __threadfence(); atomicExch(y, 0);"""),
    "lock_taken_with_no_fence": locked("", ""),
    "lock_first_taken_with_no_fence": locked("", "__threadfence();"),
    "lock_taken_with_a_narrow_fence": locked("__threadfence_block();", "__threadfence_block();"),
    "lock_by_exchange_with_no_fence": (DataRace, 1, 64, """if (t % 32) return;
        while (atomicExch(y, 1)) {} if (!BAD) __threadfence();
        y[1] += t + 1; __threadfence(); atomicExch(y, 0);  // BUG"""),
    "lock_by_a_bit_with_no_fence": (DataRace, 2, 1, """while (atomicOr(y, 1) & 1) {} if (!BAD) __threadfence();
        y[1] += b + 1; __threadfence(); atomicAnd(y, ~1);  // BUG"""),
    "flag_acquired_within_the_block": (DataRace, 2, 1, """if (!b) { y[1] = 5, __threadfence(), w[0] = 1; return; }
        int seen = 0; while (!seen)
          if (BAD) asm volatile("ld.acquire.cta.b32 %0, [%1];" : "=r"(seen) : "l"(y) : "memory");
          else asm volatile("ld.acquire.gpu.b32 %0, [%1];" : "=r"(seen) : "l"(y) : "memory");
        y[2] = y[1];  // BUG"""),
    "excused_read_that_is_used": (UninitializedRead, 1, 32, """int next = y[225 + t];  // BUG, bounds: ok
        if (t < 31 + BAD) y[t] = next;"""),
    "excused_write": (OutOfBounds, 1, 32, "y[224 + BAD + t] = t;  // BUG, bounds: ok"),
    "lockstep_reversal": (KernelWarning, 1, 32, f"v[t] = t; {WARP_SYNC}\n y[t] = v[31 - t];  // BUG"),
    "lockstep_after_a_plain_store": (KernelWarning, 1, 32, f"s[t] = t; {WARP_SYNC}\n y[t] = v[31 - t];  // BUG"),
    "lockstep_shift": (KernelWarning, 1, 32, f"""v[t] = t; __syncwarp();
        int next = v[(t + 1) % 32]; {WARP_SYNC}
        v[t] = next; y[t] = next;  // BUG"""),
    "lockstep_rounds": (KernelWarning, 1, 32, f"""v[t] = 0; __syncwarp();
        for (int i = 0; i < y[100] + 3; i++) {{ v[(t + i) % 32] += t; {WARP_SYNC} }}  // BUG
        __syncwarp(); y[t] = v[t];"""),
    "volatile_count_in_a_warp": (DataRace, 1, 32, "if (BAD) w[0] += 1; else atomicAdd(y, 1);  // BUG"),
    "volatile_collision_in_a_later_round": (DataRace, 1, 32, f"""for (int i = 0; i < y[100] + 3; i++) {{
        w[BAD && i == 2 ? 0 : (t + i) % 32] = t; {WARP_SYNC} }}  // BUG"""),
    "peek_then_exchange": peek_before("atomicExch"),
    "peek_then_xor": peek_before("atomicXor"),
    "peek_then_or": peek_before("atomicOr"),
    "peek_then_and": peek_before("atomicAnd"),
    "peek_then_increment": (DataRace, 1, 64, """unsigned* u = (unsigned*)y;
        unsigned seen = BAD ? u[0] : atomicAdd(u, 0); y[1 + t] = seen + atomicInc(u, 99);  // BUG"""),
    "reader_left_out_of_a_barrier": (DataRace, 1, 96, f"""y[1 + t] = y[0]; {SYNC}
        if (t / 32 != 1) asm volatile("bar.sync 2, 64;" ::: "memory");
        if (t == 64) y[0] = 3;  // BUG"""),
    "reader_left_out_of_a_mask": (DataRace, 1, 8, """y[1 + t] = y[0];
        if (!BAD) __syncwarp(0xff); else if (t != 4) __syncwarp(0xef);
        if (t == 0) y[0] = 3;  // BUG"""),
    "quotient_stored": divided("y[t] = t / d;"),
    "remainder_stored": divided("y[t] = t % d;"),
    "unsigned_quotient": divided("y[t] = unsigned(t) / unsigned(d);"),
    "wide_quotient": divided("y[t] = (t + (1ll << 40)) / (long long)d;"),
    "remainder_as_an_index": divided("y[t] = y[64 + (t % d & 7)];"),
    "quotient_in_a_branch": divided("if (t / d > 3) atomicAdd(y, 1);"),
    "quotient_through_shared": divided("s[t] = t / d; __syncthreads(); y[t] = s[31 - t];"),
    "unset_sum": unset("float s0; if (!BAD) s0 = 0; for (int i = 0; i < 4; i++) s0 += y[i]; y[4] = s0;"),
    "unset_count": unset("int c; if (!BAD) c = 0; for (int i = 0; i < 4; i++) c += y[i]; y[4] = c;"),
    "unset_on_one_path": unset("int c; if (y[0] || !BAD) c = 7; y[4] = c;"),
    "unset_outside_a_block": unset("int c; if (y[0] || !BAD) { y[1] = 1; c = 7; } y[4] = c;"),
    "unset_counter": unset("if (BAD) for (int i; i < 4; i++) y[4] += y[i];"),
    "unset_maximum": unset("if (BAD) { int m; for (int i = 0; i < 4; i++) if (y[i] > m) m = y[i]; y[4] = m; }"),
    "unset_sums": unset("float a[3]; a[0] = a[1] = 0; if (!BAD) a[2] = 0; for (auto& e : a) e += *y; y[4] = a[2];"),
    "small_array_overwritten": (OutOfBounds, 1, 1, """float a[4];
        for (int i = 0; i < 4 + BAD; i++) a[i] = y[i];  // BUG
        y[5] = a[0] + a[3];"""),
    "small_array_overread": (OutOfBounds, 1, 1, """int a[4] = {y[0], y[1]}, c = 0;
        for (int i = 0; i < 4 + BAD; i++) c += a[i];  // BUG
        y[5] = c;"""),
    "large_frames": (KernelFault, 1, 1, "y[40] = deep(y, BAD ? 20 : 2);"),
    "many_frames": (KernelFault, 1, 1, "y[40] = ping(BAD ? 300 : 10, y);"),
}  # fmt: skip


def kernel_text(name, body, is_bad):
    return f"""__global__ void {name}(int* y) {{ constexpr bool BAD = {int(is_bad)};
        int t = threadIdx.x, b = blockIdx.x; __shared__ int s[256]; volatile int *v = s, *w = y;
        {body}
    }}\n"""


SOURCE = f"__device__ volatile int g;{HELPERS}" + "".join(
    kernel_text(f"{name}_{is_bad}", body, is_bad) for name, (*_, body) in PLANTED.items() for is_bad in (False, True)
)


@functools.cache
def module():
    return nbgpu.compile(SOURCE, options=["-w"])


def run(name, is_bad):
    _, blocks, threads, _ = PLANTED[name]
    module()[f"{name}_{is_bad}"](np.zeros(256, np.int32), grid_dim=blocks, block_dim=threads)
