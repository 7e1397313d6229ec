"""`mma.sync`: a warp multiplies two small matrices that its registers hold, and adds a third."""

from collections.abc import Callable

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.native import F64, U64, Function, Items, count, jit
from nbgpu.ptx.matrices import shape_of
from nbgpu.ptx.syntax import Operand
from nbgpu.simulator.codegen import array_poison
from nbgpu.simulator.codegen.form import Form, Run, Tagged
from nbgpu.simulator.codegen.table import Team, Unknown, flatten, helper
from nbgpu.simulator.engine.group import Group
from nbgpu.simulator.instructions.scalar import rounding
from nbgpu.simulator.instructions.scalar.formats import FORMATS
from nbgpu.simulator.instructions.tensor import elements
from nbgpu.simulator.instructions.tensor.fast_paths import offer_product
from nbgpu.simulator.instructions.tensor.fragments import FragmentLayout, mma_layout, quarter_layout
from nbgpu.simulator.instructions.tensor.warp_bytes import fragment_reader, fragment_writer
from nbgpu.sizes import WARP_SIZE

# These come in any order, except that the layouts and the types each keep theirs.
MODIFIERS = (
    r"((?:\.(?:sync|aligned|m\d+n\d+k\d+|row|col|satfinite|r[nzmp]|xor|and|popc|"
    r"kind::(?:f8f6f4|mxf8f6f4|mxf4|mxf4nvf4)|block_scale|scale_vec::[124]X|ue8m0|ue4m3|"
    r"f16|f32|f64|bf16|tf32|e4m3|e5m2|e3m2|e2m3|e2m1|s32|[su][48]|b1))+)"
)
E2M1_SHIFT = 2  # In a byte of its own, it takes the middle four bits.
ACCUMULATE = Function[None]("accumulate", [U64] * 7, None)
Source = Callable[[Group], Tagged]  # Gives each warp's matrices, and their poison.


@helper(rf"mma{MODIFIERS}", Team.WARP)
def mma(form: Form, text: str) -> Run:
    words, (m, n, k) = text.split("."), shape_of(text)
    d, a, b, c, *scale = (word for word in words if word in elements.BITS)
    a_order, b_order = (word for word in words if word in ("row", "col"))
    if (m, k, a) == (8, 4, "f16"):
        operands = (("c", "", d), ("a", a_order, a), ("b", b_order, b), ("c", "", c))
        result, *layouts = (quarter_layout(*operand) for operand in operands)
    elif (a_order, b_order) == ("row", "col"):
        bits = 8 if "f8f6f4" in text else elements.BITS[a]
        result, sums = (mma_layout("c", m, n, kind, elements.BITS[kind]) for kind in (d, c))
        layouts = [mma_layout("a", m, k, a, bits), mma_layout("b", k, n, b, bits), sums]
    else:
        raise Unknown
    sources = matrix_sources(form, layouts)
    if scale:
        scales = 4 if "::4X" in text else k // 32
        sources[:2] = (_scaled(form, sources[index], index, scale[0], scales) for index in range(2))
    return multiply(form, words, [result, *layouts], sources)


def matrix_sources(form: Form, layouts: list[FragmentLayout]) -> list[Source]:
    """Returns the sources of A, B and C."""

    def source(operand: Operand, layout: FragmentLayout) -> Source:
        read, is_padded = fragment_reader(form, operand, *layout.registers), (layout.kind, layout.bits) == ("e2m1", 8)

        def matrices(group: Group) -> Tagged:
            codes = layout.codes(held := read(group))
            return elements.decode(codes >> E2M1_SHIFT if is_padded else codes, layout.kind), layout.poison(held)

        return matrices

    return [source(*pair) for pair in zip(form.operands[1:4], layouts, strict=True)]


def multiply(form: Form, words: list[str], layouts: list[FragmentLayout], sources: list[Source]) -> Run:
    """`words` are the instruction's modifiers. The layouts are of D, A, B and C."""
    result = layouts[0]
    write = fragment_writer(form, form.operands[0], *result.registers)
    mode = next((word for word in words if word in rounding.TO_INTEGER), "rn")
    is_xor, saturate = "xor" in words, "satfinite" in words
    if saturate and result.kind != "s32":
        raise Unknown
    if "block_scale" not in words:
        offer_product(form, layouts, saturate)

    def run(group: Group) -> None:
        (a, b, c), poisons = zip(*(source(group) for source in sources))
        if result.kind == "f64":
            codes = _fused_in_turn(a, b, c, mode)
        elif is_xor:
            codes = elements.accumulate(a, 1 - b, (1 - a) @ b + c, "s32")
        else:
            codes = elements.accumulate(a, b, c, result.kind, saturate)
        bad = None
        if any(item is not None for item in poisons):
            is_product_of_integers = result.kind == "s32" and not is_xor
            bad = _spoiled_integers(a, b, *poisons) if is_product_of_integers else elements.spoiled(*poisons)
        write(group, result.distribute(codes, bad))

    return run


def _scaled(form: Form, source: Source, index: int, kind: str, scales: int) -> Source:
    """Each row of A, or column of B, has some scales in some lane's word. Two selectors say which lane and bytes."""
    read = fragment_reader(form, form.operands[4 + 2 * index], 1)
    selectors = [form.reader(item, "u16", "picks a scale") for item in flatten([form.operands[5 + 2 * index]])]
    line = np.arange(8 if index else 16)[:, None]

    def matrices(group: Group) -> Tagged:
        (values, bad), held = source(group), read(group)
        byte, thread = (select(group)[::WARP_SIZE, None, None] for select in selectors)
        lane = 4 * line + thread % 4 if index else 4 * (line % 8) + thread % 2 * 2 + line // 8
        places = 4 * lane + (byte + np.arange(scales)) % 4

        def spread(per_byte: Array) -> Array:
            picked = np.take_along_axis(per_byte[:, None], places, axis=-1)[:, None]
            each = picked.repeat(values.shape[-1 - index] // scales, axis=-1)
            return each.swapaxes(-1, -2) if index else each

        bad = bad if held.bad is None else array_poison.first_of([bad, spread(held.bad)])
        return values * elements.decode(spread(held.data), kind), bad

    return matrices


@jit.once
def _fused_multiply_add(mode: str) -> jit.LoadedCode:
    def accumulate(totals: U64, lefts: U64, rights: U64, rows: U64, m: U64, n: U64, k: U64) -> None:
        for row in count(rows):
            total, right = Items(F64, totals + row * n * 8), Items(F64, rights + row // m * k * n * 8)
            for depth in count(k):
                left = Items(F64, lefts)[row * k + depth]
                for column in count(n):
                    total[column] = rounding.fused(left, right[depth * n + column], total[column], FORMATS["f64"], mode)

    return jit.build_functions(Function(ACCUMULATE.name, ACCUMULATE.parameters, None, accumulate))


def _fused_in_turn(a: Array, b: Array, c: Array, mode: str) -> Array:
    total, left, right = np.array(c, order="C"), np.ascontiguousarray(a), np.ascontiguousarray(b)
    (m, n), addresses = total.shape[-2:], (item.ctypes.data for item in (total, left, right))
    _fused_multiply_add(mode)[ACCUMULATE](*addresses, total.size // n, m, n, left.shape[-1])
    return total


def _spoiled_integers(a: Array, b: Array, bad_a: Array | None, bad_b: Array | None, bad_c: Array | None) -> Array:
    """Zero times any integer is zero, so it is enough to pad one of the two. A float might have been a NaN."""
    is_bad_a, is_bad_b = (
        np.zeros(value.shape, bool) if bad is None else bad != 0 for bad, value in ((bad_a, a), (bad_b, b))
    )
    matters = (is_bad_a @ (is_bad_b | (b != 0))) | ((a != 0) @ is_bad_b)
    return array_poison.whole([bad_c, elements.spoiled(bad_a, bad_b, None) * matters])
