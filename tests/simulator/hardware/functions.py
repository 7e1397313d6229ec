"""Runs CUDA's math library and intrinsics."""

import re

import numpy as np

import nbgpu
from tests.simulator.hardware.inputs import COUNT, operand

LIBRARY = """
acos(x) acosh(x) asin(x) asinh(x) atan(x) atanh(x) cbrt(x) cos(x) cosh(x) cospi(x) cyl_bessel_i0(x) cyl_bessel_i1(x)
erf(x) erfc(x) erfcinv(x) erfcx(x) erfinv(x) exp(x) exp10(x) exp2(x) expm1(x) j0(x) j1(x) jn(3,fabs(x)+1) lgamma(x)
log(x)
log10(x) log1p(x) log2(x) normcdf(x) normcdfinv(x) rcbrt(x) rsqrt(x) sin(x) sinh(x) sinpi(x) tan(x) tanh(x) tgamma(x)
y0(x) y1(x) yn(2,fabs(x)+1) atan2(x,y) hypot(x,y) pow(x,y) rhypot(x,y) norm3d(x,y,z) rnorm3d(x,y,z) norm4d(x,y,z,x)
"""
EXACT_LIBRARY = """
ceil(x) floor(x) trunc(x) round(x) rint(x) nearbyint(x) llrint(x) llround(x) ilogb(x) logb(x) fabs(x) sqrt(x) fdim(x,y)
fmax(x,y) fmin(x,y) fmod(x,y) remainder(x,y) nextafter(x,y) copysign(x,y) fma(x,y,z) ldexp(x,i%400) scalbn(x,i%40)
frexp(x,&spare) modf(x,&y)
"""
INTRINSICS = """
__brev(u) __clz(i) __ffs(i) __ffsll(l) __popcll(l) __byte_perm(u,v,w) __funnelshift_l(u,v,w) __funnelshift_rc(u,v,w)
__hadd(i,j) __rhadd(i,j) __uhadd(u,v) __urhadd(u,v) __mul24(i,j) __umul24(u,v) __mulhi(i,j) __mul64hi(l,l+j)
__sad(i,j,w)
__dp4a(i,j,i) __vimax3_s32(i,j,w) __viaddmin_s16x2_relu(u,v,w) __vimin3_u16x2(u,v,w) __saturatef(x) __frsqrt_rn(x)
__fdiv_rd(x,y) __fsqrt_ru(x) __fmaf_rz(x,y,z) __float2ull_ru(x) __ll2float_rz(l) __ddiv_ru(double(x),double(y))
(__int128(l)*l*j/(u|1)>>40) (((unsigned/**/__int128)l<<w%64)-v>>64)
half(x)+half(y) __hmul_rn(half(x),half(y)) __hfma_relu(half(x),half(y),half(z)) __hmax_nan(half(x),half(y))
hceil(half(x))
__hlt(half(x),half(y)) __half2int_rd(half(x)) __double2half(x) __hisnan(half(x)) __hgt2_mask(half2(x,y),half2(y,z))
brain(x)+brain(y) __hfma(brain(x),brain(y),brain(z)) __hmin(brain(x),brain(y)) __bfloat162int_rz(brain(x))
__int2bfloat16_ru(i)
float(__nv_fp8_e4m3(x)) float(__nv_fp8_e5m2(x)) __nv_cvt_float_to_fp8(x,__NV_NOSAT,__NV_E4M3)
"""
SIMD = (
    "absdiffs absdiffu add addss addus avgs avgu cmpeq cmpges cmpltu haddu maxs minu sads sadu seteq setgtu "
    "setles sub subss subus"
)


def _single(call):
    return call.replace("(", "f(", 1)


def expressions(approximate):
    """Returns pairs of the type of x, y and z, and an expression."""
    library = (LIBRARY if approximate else EXACT_LIBRARY).split()
    pairs = [("double", call) for call in library] + [("float", _single(call)) for call in library]
    if approximate:
        return pairs
    simd = [f"__v{name}{parts}(u,v)" for name in SIMD.split() for parts in (2, 4)]
    simd += [f"__v{name}{parts}(u)" for name in ("abs", "absss", "neg", "negss") for parts in (2, 4)]
    return pairs + [("float", call) for call in INTRINSICS.split() + simd]


def run(approximate):
    pairs = expressions(approximate)
    cases = "".join(
        f"  {{ LOAD({kind}); put(out + {index * COUNT}, {call}); }}\n" for index, (kind, call) in enumerate(pairs)
    )
    source = f"""
        #include <cuda_fp16.h>
        #include <cuda_bf16.h>
        #include <cuda_fp8.h>
        using brain = __nv_bfloat16;
        #define LOAD(T) T x = *(T*)(T##s + t), y = *(T*)(T##s + {COUNT} + t), z = *(T*)(T##s + {2 * COUNT} + t)
        // Which NaN a function returns depends on the library's version.
        template <typename T> void put(long long* place, T value) {{
          if (value != value) *place = -1; else memcpy(place, &value, min(sizeof value, size_t(8)));
        }}
        __global__ void sweep(const long long* floats, const long long* doubles, const long long* whole,
                              long long* out) {{
          int t = blockIdx.x * blockDim.x + threadIdx.x, i = whole[t], j = whole[{COUNT} + t], spare;
          unsigned u = i, v = j, w = whole[{2 * COUNT} + t];
          long long l = whole[{3 * COUNT} + t];
          out += t;
        {cases}}}"""
    columns = [[operand(kind, position) for position in range(3)] for kind in ("f32", "f64", "u32")]
    columns[2].append(operand("u64", 0))
    out = np.zeros((len(pairs), COUNT), np.int64)
    kernel = nbgpu.compile(source, options=["--diag-suppress=177,550"]).sweep
    kernel(*(np.array(column).view(np.int64) for column in columns), out, grid_dim=COUNT // 256, block_dim=256)
    return {
        f"{kind} {re.sub(r'/[*][*]/', ' ', call)}": values.view(np.uint64) for (kind, call), values in zip(pairs, out)
    }
