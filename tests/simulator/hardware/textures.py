"""Texture reads of every kind. To remake their record, on a GPU: python -m tests.simulator.hardware.textures"""

import functools
import itertools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

import nbgpu
from nbgpu.ptx.textures import ADDRESS_MODES, CHANNEL_TYPES, SamplerState, TexelLayout
from tests.simulator.hardware.record import digest

RECORD = Path(__file__).with_suffix(".json")
COUNT, PITCH_BYTES, BORDER = 512, 512, (0.3, -0.7, 2.5, 77.0)
# %5 to %7 are x, y and z, and %8 is the layer.
COORDINATES = {"1d": "%5", "2d": "%5, %6", "3d": "%5, %6, %7, %7", "a1d": "%8, %5", "a2d": "%8, %5, %6, %6"}
COORDINATES |= {"cube": "%5, %6, %7, %7", "acube": "%8, %5, %6, %7"}
RESULTS = {"f": "f32", "i": "s32", "u": "u32"}
OPCODES = [
    *(f"tex.{geometry}.v4.{result}.f32" for geometry in COORDINATES for result in RESULTS.values()),
    *(f"tex.1d.v4.{result}.s32" for result in RESULTS.values()),
    *(f"tld4.{channel}.2d.v4.f32.f32" for channel in "rgba"),
]
EDGES = [np.nan, np.inf, -np.inf, 0, -0.0, 1e-45, -1e-40, 1.2e-38, -1e-10, 3e38, -3e38, 1, -1, 0.5, 6e-8, 65504, 1e7]


class Case(NamedTuple):
    texels: np.ndarray  # With a last axis of channels.
    points: np.ndarray  # A row for each read, x first.
    sampler: SamplerState
    resource: str = "array"
    is_layered: bool = False
    gathers: str = ""  # The channel, for `tld4`.
    is_cube: bool = False


@functools.cache
def kernel():
    cases = "".join(
        f'case {number}: asm("{opcode} {{%0, %1, %2, %3}}, [%4, {{{COORDINATES[opcode.split(".")[-4]]}}}];" : '
        '"=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "l"(texture), "r"(p.x), "r"(p.y), "r"(p.z), "r"(p.w)); break;\n'
        for number, opcode in enumerate(OPCODES)
    )
    start = "__global__ void read(cudaTextureObject_t texture, int form, const uint4* points, uint4* results)"
    body = f"uint4 p = points[threadIdx.x], r = {{}}; switch (form) {{ {cases} }} results[threadIdx.x] = r;"
    return nbgpu.compile(f"{start} {{ {body} }}").read


def run(case):
    """Returns four words for each read."""
    texels, points, sampler, resource, is_layered, gathers, is_cube = case
    size, device = texels.shape[-2::-1], nbgpu.context()
    layout = TexelLayout(
        texels.dtype, texels.shape[-1], size, resource, is_layered, PITCH_BYTES * (resource == "pitched"), is_cube
    )
    rows = texels.reshape(-1, size[0] * layout.channels).view(np.uint8)
    buffer = device.to_device(np.pad(rows, ((0, 0), (0, layout.row_bytes - rows.shape[1]))))
    texture = device.backend.create_texture(buffer.memory, layout, sampler)
    words, results = np.zeros((2, len(points), 4), np.uint32)
    words[:, : points.shape[1]] = points.view(np.uint32)
    if is_layered:
        words[:, 3] = points[:, -1].astype(np.int32).view(np.uint32)
    kinds = f"{'f32' if sampler.scales_integers else RESULTS[texels.dtype.kind]}.{RESULTS[points.dtype.kind]}"
    opcode = f"{f'tld4.{gathers}' if gathers else 'tex'}.{layout.geometry}.v4.{kinds}"
    kernel()(texture.handle, OPCODES.index(opcode), words, results, grid_dim=1, block_dim=len(points))
    return results


class Inputs:
    """Made of whole numbers and exact arithmetic, so that they are the same on every machine."""

    def __init__(self):
        self._random = np.random.default_rng(0)

    def fractions(self, *shape):
        return self._random.integers(1 << 24, size=shape) / (1 << 24)

    def texels(self, size, dtype="float32", channels=4, exponents=0):
        shape, dtype = (*size[::-1], channels), np.dtype(dtype)
        if dtype.kind != "f":
            return self._random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True).astype(dtype)
        scales = self._random.integers(-exponents, exponents, shape, endpoint=True)
        return np.ldexp(2 * self.fractions(*shape) - 1, scales).astype(dtype)

    def points(self, size, is_normalized=False, margin=1.5):
        """A quarter of them lie on the edges and centres of texels."""
        points = self.fractions(COUNT, len(size)) * (np.array(size) + 2 * margin) - margin
        points[::4] = np.round(2 * points[::4]) / 2
        return (points / (size if is_normalized else 1)).astype(np.float32)

    def with_edges(self, array):
        with np.errstate(over="ignore"):
            edges = np.array(EDGES)[self._random.integers(len(EDGES), size=array.shape)].astype(array.dtype)
        return np.where(self.fractions(*array.shape) < 0.2, edges, array)


def cases():
    inputs, sizes, switch = Inputs(), [(7,), (7, 5), (7, 5, 3)], (False, True)
    for size, mode, is_normalized, is_linear in itertools.product([*sizes, (1000,)], ADDRESS_MODES, switch, switch):
        sampler = SamplerState(is_linear, (mode,) * 3, is_normalized, border=BORDER)
        name, points = f"{size} {mode} {is_normalized=} {is_linear=}", inputs.points(size, is_normalized, size[0] + 2)
        yield name, Case(inputs.texels(size), points, sampler)
        yield f"{name}, odd coordinates", Case(inputs.texels(size), inputs.with_edges(points), sampler)
        if len(size) == 2:
            yield f"{name}, pitched", Case(inputs.texels(size), points, sampler, "pitched")
            gathers = "rgba"[ADDRESS_MODES.index(mode)]
            yield f"{name}, gathered", Case(inputs.texels(size), points, sampler, gathers=gathers)
        if len(size) > 1:
            layered = np.c_[points[:, :-1], inputs.points(size[-1:])]
            yield f"{name}, layered", Case(inputs.texels(size), layered, sampler, is_layered=True)
    for dtype, channels, scales in itertools.product(CHANNEL_TYPES, (1, 2, 4), switch):
        if scales and (dtype[0] == "f" or dtype.endswith("32")):
            continue
        name, sampler = f"{channels} {dtype} {scales=}", SamplerState(False, ("border",) * 3, False, scales, BORDER)
        places = np.arange(-3, 67, dtype=np.int32)[:, None]
        yield f"{name}, fetched", Case(inputs.texels((64,), dtype, channels), places, sampler, "linear")
        for size, is_linear in itertools.product(sizes, switch if scales or dtype[0] == "f" else [False]):
            case = Case(
                inputs.texels(size, dtype, channels), inputs.points(size), sampler._replace(is_linear=is_linear)
            )
            yield f"{name}, {size} {is_linear=}", case
    for size, dtype, is_linear in itertools.product([(64,), (9, 9), (5, 5, 5)], ("float32", "float16"), switch):
        name, points, sampler = f"{size} {dtype} {is_linear=}", inputs.points(size), SamplerState(is_linear)
        yield f"{name}, far apart", Case(inputs.texels(size, dtype, exponents=14), points, sampler)
        yield f"{name}, odd texels", Case(inputs.with_edges(inputs.texels(size, dtype)), points, sampler)
    for width in (2049, 4095, 4097, 8191, 8193, 16383, 16385, 32769, 65535, 65537, 131071):
        sampler = SamplerState(True, ("wrap",) * 3, True)
        yield f"{width} wide", Case(inputs.texels((width,), channels=1), inputs.points((width,), True), sampler)
    for size in [(3, 8193), (8193, 3), (2, 2, 8193), (8193, 2, 2)]:
        yield f"{size}", Case(inputs.texels(size, channels=1), inputs.points(size, True), sampler)
    for dtype, number in itertools.product(("uint8", "int8", "uint16", "int16", "float16"), range(8)):
        border = tuple(np.float32(2.2 * inputs.fractions(4) - 1.1).tolist())
        sampler = SamplerState(False, ("border",) * 3, False, dtype[0] != "f", border)
        yield f"{dtype}, border {number}", Case(inputs.texels((1,), dtype), np.float32([[-1]]), sampler)
    for mode, is_normalized, is_linear, is_layered in itertools.product(ADDRESS_MODES, switch, switch, switch):
        sampler = SamplerState(is_linear, (mode,) * 3, is_normalized, border=BORDER)
        points = inputs.points((0, 0, 0), margin=2)  # Some lie on the cube's edges and corners.
        points = np.c_[points, inputs.points((2,))] if is_layered else points
        case = Case(
            inputs.texels((7, 7, 12 if is_layered else 6)), points, sampler, is_layered=is_layered, is_cube=True
        )
        yield f"cube {mode} {is_normalized=} {is_linear=} {is_layered=}", case


def digests():
    return {name: digest(run(case)) for name, case in cases()}


if __name__ == "__main__":
    gpu = nbgpu.set_device("cuda")
    RECORD.write_text(json.dumps({"device": gpu.info.name, "reads": digests()}, indent=0) + "\n")
