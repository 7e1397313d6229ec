"""Native fast paths for a warp's commonest matrix instructions. They follow the same tables as the helpers.

Most give up, having changed nothing, if anything is uninitialized or out of bounds. The helper then reports it.
"""

import enum
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.native import (
    F32,
    F64,
    S32,
    S64,
    U8,
    U16,
    U32,
    U64,
    Bool,
    Embedded,
    Field,
    Indirect,
    Inline,
    Items,
    Record,
    Value,
    Variable,
    count,
    function,
    load,
    maximum,
    minimum,
    otherwise,
    ret,
    select,
    store,
    when,
)
from nbgpu.native.c_library import memset
from nbgpu.native.control import unrolled
from nbgpu.native.records import scratch
from nbgpu.native.values import F64x8
from nbgpu.ptx.syntax import Address, Immediate, Operand, Register, Symbol
from nbgpu.simulator.addresses import SHARED_BASE, is_shared
from nbgpu.simulator.codegen.form import Form
from nbgpu.simulator.codegen.poison import whole, within
from nbgpu.simulator.codegen.symbols import address_form
from nbgpu.simulator.codegen.table import flatten
from nbgpu.simulator.engine import waits
from nbgpu.simulator.engine.group import MemoryOperation
from nbgpu.simulator.engine.register_file import Columns, each_register
from nbgpu.simulator.instructions.scalar import rounding
from nbgpu.simulator.instructions.scalar.formats import FORMATS, TF32_KEPT_BITS, encode
from nbgpu.simulator.instructions.tensor import elements
from nbgpu.simulator.instructions.tensor.fragments import FragmentLayout
from nbgpu.simulator.memory.bulk import Action, Batch, transfer_all
from nbgpu.simulator.state.access import Mode, PackedType
from nbgpu.simulator.state.instrumentation import instrumentation
from nbgpu.simulator.state.records import Launch, Warp
from nbgpu.sizes import WARP_SIZE

FRAGMENT_SIZES = (1, 2, 4, 8)  # In registers.
MOST_REGISTERS, MOST_ELEMENTS = max(FRAGMENT_SIZES), 1024
MOST_PIECES = WARP_SIZE * MOST_REGISTERS


class Coding(enum.IntEnum):
    """How a matrix's elements are held in registers."""

    NIBBLES = 0  # These three have a table of values.
    BYTES = 1
    HALVES = 2
    FLOATS = 3
    INTEGERS = 4


class Fragment(Record):
    """Some registers of each lane."""

    length = Field(U32)
    poison_count = Field(U32)
    slots = Inline(U32, MOST_REGISTERS)
    poison_slots = Inline(U32, MOST_REGISTERS)


class Matrix(Record):
    """One operand of a product: its registers, and the tables that decode them."""

    fragment = Embedded(Fragment)
    coding = Field(U32)
    kept_bits = Field(U32)
    size = Field(U64)
    order = Indirect(U64)  # The layout's holders; or for the result its places.
    values = Indirect(F64)


class ProductPlan(Record):
    """What `multiply` needs of one `mma` or `wmma.mma`."""

    function = Field(U64)
    batch = Field(U32)  # How many products the warp has.
    m = Field(U32)
    n = Field(U32)
    k = Field(U32)
    saturates = Field(U32)
    matrices = Inline(Matrix, 4)  # D, A, B and C.


class PiecePlan(Record):
    """What a fast path needs of one `ldmatrix`, `stmatrix`, `wmma.load` or `wmma.store`.

    Lane `i % 32` moves piece `i`. It is at the lane's address; for `wmma`, plus `bytes[i]` plus `lines[i]` steps.
    """

    function = Field(U64)
    held = Embedded(Fragment)
    base = Embedded(Fragment)  # Each of these two has one register or none, to which the constant is added.
    step = Embedded(Fragment)
    base_constant = Field(U64)
    step_constant = Field(U64)
    narrow_origin = Field(U64)  # What an address of 32 bits counts from.
    is_narrow = Field(U32)
    is_wmma = Field(U32)  # Then the lanes must agree on the address. If not, it must be in shared memory.
    type = Embedded(PackedType)
    lanes = Field(U64)
    piece_count = Field(U64)
    element_bits = Field(U64)
    unit_bytes = Field(U64)
    bytes = Indirect(U64)
    lines = Indirect(U64)
    order = Indirect(U64)


def _each_register(warp: Warp, slots: Items[U32], length: U32) -> Iterator[tuple[U64, U32]]:
    """Yields each one's address, and its place among all that the warp holds."""
    threads, offsets = warp.threads, [U64(slots[index]) * 8 for index in range(MOST_REGISTERS)]
    for size in FRAGMENT_SIZES:
        with when((length > size // 2) & (length <= size)):
            for lane in count(WARP_SIZE):
                registers = threads[lane].registers
                yield from ((registers + offsets[index], lane * size + index) for index in range(size))


@function
def _gather(warp: Warp, fragment: Fragment, words: U64) -> Bool:
    poison = Variable(U64(0))
    for register, _ in _each_register(warp, fragment.poison_slots, fragment.poison_count):
        poison.value |= load(U64, register)
    for register, place in _each_register(warp, fragment.slots, fragment.length):
        Items(U32, words)[place] = load(U32, register)
    return poison.value == 0


@function
def _scatter(warp: Warp, fragment: Fragment, words: U64) -> None:
    for register, place in _each_register(warp, fragment.slots, fragment.length):
        store(register, U64(Items(U32, words)[place]))
    for register, _ in _each_register(warp, fragment.poison_slots, fragment.poison_count):
        store(register, U64(0))


@function
def _decode(matrix: Matrix, words: U64, decoded: U64) -> None:
    order, values, kept_bits = matrix.order, matrix.values, matrix.kept_bits
    readers: dict[Coding, Callable[[U64], Any]] = {
        Coding.NIBBLES: lambda at: values[Items(U8, words)[at // 2] >> at % 2 * 4],
        Coding.BYTES: lambda at: values[Items(U8, words)[at]],
        Coding.HALVES: lambda at: values[Items(U16, words)[at]],
        Coding.FLOATS: lambda at: (Items(U32, words)[at] & kept_bits).view(F32),
        Coding.INTEGERS: lambda at: Items(S32, words)[at],
    }
    for coding, read in readers.items():
        with when(matrix.coding == coding):
            for index in unrolled(matrix.size):
                Items(F64, decoded)[index] = read(order[index])


@function
def multiply(warp: Warp, product: ProductPlan) -> Bool:
    words, a, b, total = scratch(4 * WARP_SIZE * MOST_REGISTERS), *(scratch(8 * MOST_ELEMENTS) for _ in range(3))
    for index, decoded in enumerate((a, b, total), 1):
        with when(~_gather(warp, product.matrices[index].fragment, words)):
            ret(Bool(False))
        _decode(product.matrices[index], words, decoded)
    n, k, result = product.n, product.k, product.matrices[0]
    for band in count(product.batch * product.m // 8):
        own_b = b + U64(band * 8 // product.m * k * n) * 8
        for eighth in count(n // 8):
            sums = [(U64(band * 8 + row), Variable(F64x8(0.0))) for row in range(8)]
            for depth in count(k):
                right = load(F64x8, own_b + U64(depth * n + eighth * 8) * 8)
                for row, own in sums:
                    own.value += F64x8(Items(F64, a)[row * k + depth]) * right
            for row, own in sums:
                place = total + (row * n + eighth * 8) * 8
                store(place, own.value + load(F64x8, place))
    largest = select(product.saturates != 0, S64(2**31 - 1), 2**63 - 1)
    writers: dict[Coding, tuple[Any, Any]] = {
        Coding.HALVES: (U16, lambda value: encode(rounding.narrow(value, FORMATS["f16"], "rn"), FORMATS["f16"])),
        Coding.FLOATS: (F32, lambda value: encode(value, FORMATS["f32"])),
        Coding.INTEGERS: (U32, lambda value: minimum(maximum(S64(value), ~largest), largest)),
    }
    for coding, (kind, convert) in writers.items():
        with when(result.coding == coding):
            places = result.order
            for index in unrolled(result.size):
                Items(kind, words)[index] = convert(Items(F64, total)[places[index]])
    _scatter(warp, result.fragment, words)
    return Bool(True)


@function
def add_products(launch: Launch, threads: U64, length: U64, sums: Columns, totals: U64, places: U64, adds: U32) -> None:
    """For `wgmma`: adds each warp's matrix of doubles to its float32 registers, or with no `adds` replaces them.

    `places` has a row for each register, and a column for each lane.
    """
    slots, width = sums.slots, sums.length
    for register, row, column in each_register(launch, threads, length, sums):
        place = (row & -WARP_SIZE) * width + Items(U64, places)[column * WARP_SIZE + row % WARP_SIZE]
        total = Items(F64, totals)[place] + select(adds != 0, load(F32, register), 0)
        store(register, U64(encode(total, FORMATS["f32"]).view(U32)))
        poison = register + (slots[width + column] - slots[column]) * 8
        with when(load(U64, poison) != 0, unlikely=True):
            store(poison, select(adds != 0, whole([within(load(U64, poison), 4)]), 0))


def _read_operand(warp: Warp, lanes: U64, operand: Fragment, constant: U64, values: Items[U64]) -> None:
    """Gives up if one of the first lanes has poison there."""
    threads, poison = warp.threads, Variable(U64(0))
    with when(operand.poison_count != 0):
        offset = U64(operand.poison_slots[0]) * 8
        for lane in count(lanes):
            poison.value |= load(U64, threads[lane].registers + offset)
    with when(poison.value != 0):
        ret(Bool(False))
    has_register, offset = operand.length != 0, U64(operand.slots[0]) * 8
    for lane in count(lanes):
        values[lane] = select(has_register, load(U64, threads[lane].registers + offset), 0) + constant


def _batch_of_pieces(warp: Warp, plan: PiecePlan, pieces: U64) -> Batch:
    """Reads the operands, and lists each piece's thread and address."""
    threads, addresses, strides = (Items(U64, scratch(8 * MOST_PIECES)) for _ in range(3))
    lanes, first_thread, is_wrong = plan.lanes, U64(warp.threads[0].number), Variable(Bool(False))
    givers, origin = select(plan.is_wmma != 0, WARP_SIZE, lanes), plan.narrow_origin
    _read_operand(warp, givers, plan.base, plan.base_constant, addresses)
    with when(plan.is_narrow != 0):
        for lane in count(givers):
            addresses[lane] = U64(S64(S32(addresses[lane]))) + origin
    with when(plan.is_wmma == 0):
        for lane in count(lanes):
            threads[lane], is_wrong.value = first_thread + lane, is_wrong.value | ~is_shared(addresses[lane])
    with otherwise():
        _read_operand(warp, givers, plan.step, plan.step_constant, strides)
        start, stride = addresses[0], U32(strides[0])
        for lane in count(WARP_SIZE):
            is_wrong.value |= (addresses[lane] != start) | (U32(strides[lane]) != stride)
        lines, first_bytes, line_bits = plan.lines, plan.bytes, plan.element_bits * stride
        for index in count(plan.piece_count):
            threads[index] = first_thread + index % WARP_SIZE
            addresses[index] = start + first_bytes[index] + lines[index] * line_bits // 8
    with when(is_wrong.value):
        ret(Bool(False))
    batch = Batch(memset(scratch(Batch.stride), 0, Batch.stride))
    batch.length, batch.pc, batch.type = plan.piece_count, warp.positions[0] >> 1, load(U64, plan.type)
    batch.threads, batch.addresses, batch.data = threads.address, addresses.address, pieces
    return batch


def _try(warp: Warp, batch: Batch, action: Action) -> None:
    batch.action = action
    with when(transfer_all(warp.block.launch, batch) != 0, unlikely=True):
        ret(Bool(False))


def _each_unit(plan: PiecePlan) -> Iterator[tuple[type[Value], U64, U64]]:
    """Yields the type of the units that move, and each one's place in the registers and among the pieces."""
    for kind in (U8, U16, U32):
        with when(plan.unit_bytes == kind.bits // 8):
            order = plan.order
            yield from (
                (kind, index, order[index]) for index in unrolled(plan.held.length * (WARP_SIZE * 32 // kind.bits))
            )


@function
def load_pieces(warp: Warp, plan: PiecePlan) -> Bool:
    pieces, words = (scratch(4 * WARP_SIZE * MOST_REGISTERS) for _ in range(2))
    batch = _batch_of_pieces(warp, plan, pieces)
    # A profiler must not count a piece twice, should the helper take over.
    if any(plugin.needs_lockstep for plugin in instrumentation()):
        batch.type |= Mode.UNOBSERVED
        _try(warp, batch, Action.READ)
        batch.type = load(U64, plan.type)
    waits.synchronized(warp)  # The warp touches memory as one, so this cannot race with its own lanes.
    _try(warp, batch, Action.READ)
    waits.synchronized(warp)
    for kind, in_words, in_pieces in _each_unit(plan):
        Items(kind, words)[in_words] = Items(kind, pieces)[in_pieces]
    _scatter(warp, plan.held, words)
    return Bool(True)


@function
def store_pieces(warp: Warp, plan: PiecePlan) -> Bool:
    pieces, words = (scratch(4 * WARP_SIZE * MOST_REGISTERS) for _ in range(2))
    batch = _batch_of_pieces(warp, plan, pieces)
    with when(~_gather(warp, plan.held, words)):
        ret(Bool(False))
    _try(warp, batch, Action.LOCATE)
    for kind, in_words, in_pieces in _each_unit(plan):
        Items(kind, pieces)[in_pieces] = Items(kind, words)[in_words]
    waits.synchronized(warp)
    _try(warp, batch, Action.WRITE)
    waits.synchronized(warp)
    return Bool(True)


@function
def permute(warp: Warp, plan: PiecePlan) -> Bool:
    """For `movmatrix`, whose source is the plan's `base`."""
    source, words = (scratch(4 * WARP_SIZE) for _ in range(2))
    with when(~_gather(warp, plan.base, source)):
        ret(Bool(False))
    for index in unrolled(2 * WARP_SIZE):
        Items(U16, words)[index] = Items(U16, source)[plan.order[index]]
    _scatter(warp, plan.held, words)
    return Bool(True)


EXPORTS = (multiply, add_products, load_pieces, store_pieces, permute)


def _describe(fragment: Any, form: Form, operands: list[Operand]) -> bool:
    """Returns whether they are all registers, and few enough."""
    slots, names = form.routine.slots, [item.name for item in operands if isinstance(item, Register)]
    if len(names) != len(operands) or len(names) not in (0, *FRAGMENT_SIZES):
        return False
    poisons = [slots.poisons[name] for name in names if name in slots.poisons]
    fragment.length, fragment.poison_count = len(names), len(poisons)
    fragment.slots[: len(names)] = [slots.values[name] for name in names]
    fragment.poison_slots[:] = np.resize(poisons or 0, MOST_REGISTERS).tolist()  # To visit one twice is harmless.
    return True


def offer_product(form: Form, layouts: list[FragmentLayout], saturates: bool) -> None:
    """Takes the layouts of D, A, B and C of a plain `a @ b + c`."""
    plan, tables = ProductPlan.struct(saturates=saturates), []
    (plan.batch, plan.m, plan.n), plan.k = layouts[0].shape, layouts[1].shape[2]
    for number, (matrix, operand, layout) in enumerate(zip(plan.matrices, form.operands, layouts)):
        bits, order = layout.bits, np.ascontiguousarray(layout.holders if number else layout.places, np.int64)
        is_plain = bits == elements.BITS[layout.kind] and bits in (4, 8, 16, 32)
        if not (is_plain and len(order) <= MOST_ELEMENTS and _describe(matrix.fragment, form, flatten([operand]))):
            return
        matrix.coding = Coding.INTEGERS if layout.kind == "s32" else (4, 8, 16, 32).index(bits)
        matrix.kept_bits = TF32_KEPT_BITS if layout.kind == "tf32" else 0xFFFFFFFF
        matrix.size, matrix.order = len(order), order.ctypes.data
        matrix.values = elements.values_of(layout.kind).ctypes.data if bits < 32 else 0
        tables.append(order)
    form.fast_path = multiply, plan, tables


def offer_permutation(form: Form, order: Array) -> None:
    plan, (result, source) = PiecePlan.struct(order=order.ctypes.data), form.operands
    if _describe(plan.held, form, flatten([result])) and _describe(plan.base, form, flatten([source])):
        form.fast_path = permute, plan, order


def offer_move(
    form: Form, operation: MemoryOperation, lanes: int, unit_bytes: int, order: Array, wmma: tuple[Any, ...] = ()
) -> None:
    """For `wmma`: its stride, the bits of an element, and each piece's line and first byte."""
    (base, offset, _), shared = operation.address or Address(None), form.kernel.shared.addresses
    stride, bits, *places = wmma or (Immediate(0), 0, *np.zeros((2, lanes), np.int64))
    while unit_bytes < 4 and not (order[::2] % 2).any() and (order[1::2] == order[::2] + 1).all():
        unit_bytes, order = 2 * unit_bytes, order[::2] // 2  # Neighbours that stay together move as one.
    tables = [np.ascontiguousarray(item, np.int64) for item in (*places, order)]
    is_named, is_store = isinstance(base, Symbol) and base.name in shared, Mode.WRITES in operation.mode
    plan = PiecePlan.struct(lanes=lanes, piece_count=len(tables[0]), unit_bytes=unit_bytes)
    plan.type = PackedType.struct.from_buffer_copy(operation.type.word.to_bytes(8, "little"))
    plan.lines, plan.bytes, plan.order = (table.ctypes.data for table in tables)
    plan.base_constant = offset + (shared[base.name] + base.offset if isinstance(base, Symbol) and is_named else 0)
    is_in_shared, plan.is_narrow = address_form(form.kernel, base, form.opcode.space)
    plan.narrow_origin, plan.is_wmma, plan.element_bits = SHARED_BASE * is_in_shared, bool(wmma), bits
    plan.step_constant = int(stride.value) if isinstance(stride, Immediate) else 0
    parts: tuple[tuple[Any, list[Operand]], ...] = (
        (plan.held, flatten([form.operands[is_store]])),
        (plan.base, [] if is_named else [base or Immediate(0)]),
        (plan.step, [] if isinstance(stride, Immediate) else [stride]),
    )
    if unit_bytes <= 4 and all(_describe(fragment, form, operands) for fragment, operands in parts):
        form.fast_path = store_pieces if is_store else load_pieces, plan, tables
