"""Bare wgmma instructions over raw bytes, with no header between. To remake the record of a GPU's answers, on Hopper:
python -m tests.tensor_cores.wgmma_record
"""

import hashlib
import itertools
import zlib
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

import nbgpu
from tests.tensor_cores.mma_sweep import FLOATS

RECORD = Path(__file__).with_name("wgmma_record.npz")
TYPES = FLOATS | {"s8": np.int8, "u8": np.uint8, "b1": np.uint8, "s32": np.int32}
FLOAT_PRODUCTS = [("f32", "f16", "f16"), ("f16", "f16", "f16"), ("f32", "bf16", "bf16"), ("f32", "tf32", "tf32")]
FLOAT_PRODUCTS += itertools.product(("f32", "f16"), ("e4m3", "e5m2"), ("e4m3", "e5m2"))
INTEGER_PRODUCTS = [*itertools.product(["s32"], ("s8", "u8"), ("s8", "u8")), ("s32", "b1", "b1")]
SWIZZLE_CODES = {0: 0, 128: 1, 64: 2, 32: 3}
A_BYTES, IMAGE_BYTES, IDENTITY_BYTES = 8 << 10, 40 << 10, 512
# What the blocks of a launch are given. All but the last have exact results, in whatever order they are added.
DATA = ("small", "overwriting", "special", "tiny", "random")
PROBES = 16


class Form(NamedTuple):
    d: str
    a: str
    b: str
    n: int
    a_from: str = "k"  # A K-major tile, an MN-major one, or "registers".
    b_from: str = "k"
    swizzle: int = 128
    signs: tuple[int, int] = (1, 1)
    saturates: bool = False

    def __str__(self):
        return "-".join(map(str, [*self[:7], *self.signs, *["satfinite"] * self.saturates]))

    @property
    def registers(self):
        return self.n * np.dtype(TYPES[self.d]).itemsize // 8

    @property
    def instruction(self):
        depth = 256 if self.a == "b1" else 32 // np.dtype(TYPES[self.a]).itemsize
        opcode = f"m64n{self.n}k{depth}{'.satfinite' * self.saturates}.{self.d}.{self.a}.{self.b}"
        in_registers = self.a_from == "registers"
        operands = ["{a0, a1, a2, a3}" if in_registers else "first", "second", "adds"]
        operands += self.signs if self.d != "s32" else ()
        if self.a in ("f16", "bf16"):
            operands += [int(order == "mn") for order in (self.a_from, self.b_from)[in_registers:]]
        sums = ", ".join(f"d{index}" for index in range(self.registers))
        popcount = ".and.popc" * (self.a == "b1")
        return f"wgmma.mma_async.sync.aligned.{opcode}{popcount} {{{sums}}}, {', '.join(map(str, operands))};"


def forms():
    """Each pair of types from each source; each order with each swizzle; and each N."""
    signs, swizzles = itertools.cycle([(1, 1), (-1, 1), (1, -1), (-1, -1), (1, 1)]), itertools.cycle(SWIZZLE_CODES)
    for types, source in itertools.product(FLOAT_PRODUCTS + INTEGER_PRODUCTS, ("k", "registers")):
        if types[0] != "s32":
            yield Form(*types, 8, source, "k", next(swizzles), next(signs))
        else:
            yield Form(*types, 8, source, "k", next(swizzles), saturates=source == "k" and types[1] != "b1")
    orders = itertools.product(SWIZZLE_CODES, itertools.product(("k", "mn", "registers"), ("k", "mn")))
    halves = itertools.cycle([*FLOAT_PRODUCTS[:3], FLOAT_PRODUCTS[2], FLOAT_PRODUCTS[1]])
    others = itertools.cycle([FLOAT_PRODUCTS[3], FLOAT_PRODUCTS[5], INTEGER_PRODUCTS[1], INTEGER_PRODUCTS[4]])
    for n in range(16, 257, 8):
        if n % 32:
            swizzle, order = next(orders)
            yield Form(*next(halves), n, *order, swizzle)
        else:
            yield Form(*next(others), n, swizzle=list(SWIZZLE_CODES)[n // 48 % 4])


def kernel_text(name, form):
    """Each block copies its image to shared memory, and runs the instruction once. Descriptors count from the image."""
    each = [f"[at + {4 * index}], d{index};" for index in range(form.registers)]
    loads = "\n".join(f"ld.global.b32 d{index}, [at + {4 * index}];" for index in range(form.registers))
    stores = "\n".join(f"st.global.b32 {operands}" for operands in each)
    return f"""
.visible .entry {name}(.param .u64 images, .param .u64 controls, .param .u64 fragments, .param .u64 sums) {{
.reg .b32 d<{form.registers}>, a<4>, block, thread, offset, base, to;
.reg .b64 at, from, first, second, wide;
.reg .pred adds, more;
mov.u32 block, %ctaid.x; mov.u32 thread, %tid.x; mov.u32 base, tiles;
ld.param.u64 at, [images]; mad.wide.u32 at, block, {IMAGE_BYTES}, at;
shl.b32 offset, thread, 4;
copy:
mad.wide.u32 from, offset, 1, at; ld.global.v4.b32 {{a0, a1, a2, a3}}, [from];
add.u32 to, base, offset; st.shared.v4.b32 [to], {{a0, a1, a2, a3}};
add.u32 offset, offset, 2048; setp.lt.u32 more, offset, {IMAGE_BYTES}; @more bra copy;
fence.proxy.async; bar.sync 0;
ld.param.u64 at, [controls]; mad.wide.u32 at, block, 24, at;
ld.global.u64 first, [at]; ld.global.u64 second, [at + 8]; ld.global.u64 wide, [at + 16]; setp.ne.u64 adds, wide, 0;
shr.u32 base, base, 4; cvt.u64.u32 wide, base; add.u64 first, first, wide; add.u64 second, second, wide;
mad.lo.u32 thread, block, 128, thread;
ld.param.u64 at, [fragments]; mad.wide.u32 at, thread, 16, at; ld.global.v4.b32 {{a0, a1, a2, a3}}, [at];
ld.param.u64 at, [sums]; mad.wide.u32 at, thread, {4 * form.registers}, at;
{loads}
wgmma.fence.sync.aligned;
{form.instruction}
wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
{stores}
}}"""


def run(form, images, controls, fragments, sums):
    head = ".version 8.4\n.target sm_90a\n.address_size 64\n.extern .shared .align 1024 .b8 tiles[];"
    nbgpu.load_ptx(head + kernel_text("product", form)).product(
        *(images, np.array(controls, np.uint64), fragments, sums),
        grid_dim=len(images),
        block_dim=128,
        shared_mem_bytes=IMAGE_BYTES,
    )
    return sums


def descriptor(start, leading_bytes, stride_bytes, swizzle, base_offset=0):
    return start >> 4 | leading_bytes << 12 | stride_bytes << 28 | base_offset << 49 | SWIZZLE_CODES[swizzle] << 62


def packed_descriptor(start, order, swizzle):
    """For an operand that has few or no gaps."""
    width = swizzle or 16
    if order == "mn" and swizzle:
        return descriptor(start, 16 * width, 8 * width, swizzle)
    return descriptor(start, 128, max(8 * width, 256), swizzle)


def values(random, kind, size_bytes, data, is_b=False):
    dtype = np.dtype(TYPES[kind])
    count = size_bytes // dtype.itemsize
    if kind == "s32":  # Near enough to the ends of the range to overflow.
        near = random.integers(0, 1 << 17, count)
        return (np.where(near % 2, 2**31 - 1 - near, near - 2**31) if data == "special" else near).astype(dtype)
    if dtype.kind in "iu":
        return random.integers(0, 256, count, np.uint8)
    numbers = random.standard_normal(count) if data == "random" else random.integers(-3, 4, count).astype(float)
    if data == "special":
        numbers = np.where(random.random(count) < 0.01, random.choice([np.inf, -np.inf, np.nan], count), numbers)
    if data == "tiny" and is_b:
        numbers *= float(ml_dtypes.finfo(dtype).smallest_subnormal) * (1 << 13 if kind == "tf32" else 1)
    if kind == "tf32":  # The bits that it ignores.
        return numbers.astype(dtype).view(np.uint32) | random.integers(0, 1 << 13, count, np.uint32)
    return numbers.astype(dtype)


def answers(form):
    """Returns the accumulators' bytes for each of DATA."""
    random = np.random.default_rng(zlib.crc32(str(form).encode()))

    def table(kind, size_bytes, is_b=False):
        return np.stack([values(random, kind, size_bytes, data, is_b).view(np.uint8) for data in DATA])

    images = np.hstack([table(form.a, A_BYTES), table(form.b, IMAGE_BYTES - A_BYTES, is_b=True)])
    first, second = (
        packed_descriptor(0, form.a_from, form.swizzle),
        packed_descriptor(A_BYTES, form.b_from, form.swizzle),
    )
    sums = table(form.d, 128 * 4 * form.registers)
    sums[DATA.index("overwriting")] = 0xFF  # A NaN, which must leave no trace.
    controls = [(first, second, data not in ("overwriting", "tiny")) for data in DATA]
    return run(form, images, controls, table(form.a, 128 * 16), sums)


def digests(sums):
    return [hashlib.sha256(row.tobytes()).hexdigest()[:10] for row in sums]


def probe_descriptors(order, swizzle):
    """The first is everyday. Then come any start, any two offsets, and lastly any base offset."""
    random = np.random.default_rng(swizzle + (order == "mn"))
    found = [packed_descriptor(0, order, swizzle), descriptor(1024, 0, 0, swizzle)]
    for index in range(2, PROBES):
        start = 16 * int(random.integers(512)) if index % 4 else 128 * int(random.integers(64))
        offsets = (16 * random.integers(200, size=2)).tolist() if index % 3 else (2048, 1024)
        found.append(descriptor(start, *offsets, swizzle, int(random.integers(1, 8)) * (index >= PROBES // 2)))
    return found


def addresses_read(operand, order, swizzle):
    """Returns, for each probe, the offset in bytes of each element: by row of A or column of B, and then by k.

    Each half in shared memory has its own index for its bits, and the other operand is the identity.
    """
    image = np.arange(IMAGE_BYTES // 2, dtype=np.uint16)
    image[-IDENTITY_BYTES // 2 :] = (
        np.eye(16, dtype=np.float16).reshape(16, 2, 8).swapaxes(0, 1).view(np.uint16).ravel()
    )
    identity = descriptor(IMAGE_BYTES - IDENTITY_BYTES, 256, 128, 0)
    form = Form("f32", "f16", "f16", 16, order) if operand == "a" else Form("f32", "f16", "f16", 64, "registers", order)
    thread, index = np.indices((128, form.registers))
    row, column = thread // 32 * 16 + thread % 32 // 4 + index // 2 % 2 * 8, index // 4 * 8 + thread % 4 * 2 + index % 2
    fragment = (row % 16 == column)[:, :8].astype(np.float16)
    controls = [(each, identity, 0) if operand == "a" else (0, each, 0) for each in probe_descriptors(order, swizzle)]
    sums = np.zeros((PROBES, *row.shape), np.float32)
    run(form, np.tile(image, (PROBES, 1)), controls, np.tile(fragment, (PROBES, 1)), sums)
    result = np.zeros((PROBES, 64, form.n), np.float16)
    result[:, row, column] = sums
    return 2 * (result if operand == "a" else result[:, :16].swapaxes(1, 2)).view(np.uint16)


LAYOUTS = list(itertools.product(("k", "mn"), SWIZZLE_CODES))


def save(device, results, layouts, path=RECORD):
    """Of an inexact result we keep the values, and so only where N is 8. Addresses pack well as differences."""
    inexact = {str(form): sums[-1] for form, sums in results.items() if form.n == 8 and form.d != "s32"}
    exact = [digests(sums if form.d == "s32" else sums[:-1]) for form, sums in results.items()]
    np.savez_compressed(
        path,
        device=device,
        names=list(map(str, results)),
        digests=[" ".join(row) for row in exact],
        address_steps=np.diff(np.reshape(layouts, -1), prepend=np.uint16(0)).reshape(np.shape(layouts)),
        **inexact,
    )


def measure():
    layouts = [[addresses_read(operand, *layout) for layout in LAYOUTS] for operand in "ab"]
    return {form: answers(form) for form in forms()}, layouts


if __name__ == "__main__":
    save(nbgpu.set_device("cuda").info.name, *measure())
