"""Has the driver encode a tensor map."""

import ctypes

from cuda.bindings import driver as api

from nbgpu.cuda.driver import bare
from nbgpu.cuda.gpu import Gpu
from nbgpu.ptx.tensor_maps import MAP_BYTES, MOST_DIMENSIONS, Tiling
from nbgpu.sizes import round_up

KINDS = {"u": "UINT", "s": "INT", "f": "FLOAT", "bf": "BFLOAT"}


def encode(gpu: Gpu, tiling: Tiling, address: int) -> bytes:
    kind = tiling.element.rstrip("0123456789")
    swizzle = f"{tiling.swizzle}B" if tiling.swizzle else "NONE"
    swizzle += f"_ATOM_{tiling.swizzle_atom}B" if tiling.swizzle_atom > 16 else ""
    promotion = f"L2_{tiling.l2_promotion}B" if tiling.l2_promotion else "NONE"
    fill = "NAN_REQUEST_ZERO_FMA" if tiling.fills_nan else "NONE"
    room = ctypes.create_string_buffer(2 * MAP_BYTES)  # The bindings would not align the map as the driver asks.
    start = round_up(ctypes.addressof(room), MAP_BYTES)
    with gpu.current():
        status = bare("cuTensorMapEncodeTiled")(
            ctypes.c_void_p(start),
            getattr(
                api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{tiling.element.replace(kind, KINDS[kind])}"
            ).value,
            len(tiling.shape),
            ctypes.c_void_p(address),
            *((ctypes.c_uint64 * MOST_DIMENSIONS)(*numbers) for numbers in (tiling.shape, tiling.strides_bytes)),
            *((ctypes.c_uint32 * MOST_DIMENSIONS)(*numbers) for numbers in (tiling.box, tiling.element_strides)),
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE.value,
            getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}").value,
            getattr(api.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_{promotion}").value,
            getattr(api.CUtensorMapFloatOOBfill, f"CU_TENSOR_MAP_FLOAT_OOB_FILL_{fill}").value,
        )
    if status:
        raise gpu.failure(api.CUresult(status), "encoding a tensor map")
    return ctypes.string_at(start, MAP_BYTES)
