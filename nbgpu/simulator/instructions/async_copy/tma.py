"""TMA: copies of a box of a tensor, which a tensor map describes; and the instructions that edit a map."""

import functools
from collections.abc import Callable

import numpy as np

from nbgpu import errors
from nbgpu.dtypes import Array
from nbgpu.faults import NotSimulated
from nbgpu.ptx.syntax import Address, Operand
from nbgpu.ptx.tensor_maps import MAP_BYTES, TILE_ALIGNMENT, UNIT_BYTES
from nbgpu.simulator.addresses import is_local, is_shared
from nbgpu.simulator.codegen import array_poison
from nbgpu.simulator.codegen.form import Form, Run
from nbgpu.simulator.codegen.table import Unknown, address_operand, constant, flatten, helper
from nbgpu.simulator.engine import waits
from nbgpu.simulator.engine.group import Accesses, Group, MemoryOperation, locate_units
from nbgpu.simulator.instructions.async_copy import bulk_copy, tensor_maps
from nbgpu.simulator.instructions.async_copy.bulk_copy import REDUCING, REDUCTION, SIGNALS, Delivery, enforce, refuse
from nbgpu.simulator.instructions.async_copy.tensor_maps import ELEMENT_BYTES, ELEMENTS, FORMAT, Boxes
from nbgpu.simulator.instructions.async_copy.tracking import Task
from nbgpu.simulator.state.access import Mode
from nbgpu.simulator.state.instrumentation import Fence

TMA = bulk_copy.wording("a TMA load", "a TMA store")
MAP_ALIGNMENT = 64
OUT_OF_REACH = (
    "gives TMA a tensor map in local or shared memory, which it cannot reach\n"
    "Declare the parameter `const __grid_constant__`, and pass it on by reference."
)
NAN_FILL = np.full(UNIT_BYTES // 2, 0x7FF7, np.uint16).view(np.uint8)  # A NaN in every float type.
OPTIONS = rf"((?:\.tile|{SIGNALS}|\.multicast::cluster|\.cta_group::[12]|\.bulk_group|\.L2::cache_hint)*)"
INTEGERS = ("u32", "s32", "u64", "s64")
REDUCIBLE = {
    "add": ("u32", "s32", "u64", "f16", "bf16", "f32", "f32.ftz", "f64"),
    **dict.fromkeys(("min", "max"), (*INTEGERS, "f16", "bf16")),
    **dict.fromkeys(("inc", "dec"), ("u32",)),
    **dict.fromkeys(("and", "or", "xor"), INTEGERS[:3]),
}


class MapOperand:
    """The 128 bytes at each thread's address, which the thread reads or writes as one."""

    def __init__(self, form: Form, operand: Address, space: str) -> None:
        self._operand, self.read_address = operand, form.address_reader(operand, space)

    def read(self, group: Group, must_be_set: bool = True) -> Array:
        accesses = self._locate(group, Mode.READS)
        if must_be_set:
            accesses.demand_written("is used as a tensor map")
        return accesses.read()[0].reshape(-1).view(FORMAT)

    def write(self, group: Group, maps: Array) -> None:
        self._locate(group, Mode.WRITES).write(maps)

    def _locate(self, group: Group, mode: Mode) -> Accesses:
        starts = self.read_address(group)
        text = f"uses a tensor map whose address is not a multiple of {MAP_ALIGNMENT}\nCheck how it was allocated."
        refuse(starts % MAP_ALIGNMENT != 0, errors.Misaligned, lambda _: text)
        units = starts[:, None] + np.arange(0, MAP_BYTES, UNIT_BYTES)
        return locate_units(group, MemoryOperation(self._operand, mode, UNIT_BYTES, 8), units)


def _box_reader(form: Form, tensor: Operand, tile: Operand, is_store: bool) -> Callable[[Group], tuple[Array, Boxes]]:
    """Returns a function that gives each thread's map and box, and refuses what the hardware would trap on."""
    if not isinstance(tensor, Address):
        raise Unknown
    operand, read_tile = MapOperand(form, tensor, ""), form.address_reader(address_operand(tile), "shared")
    readers = [form.reader(item, "s32", "is a box's coordinate") for item in flatten(tensor.rest)]

    def read_boxes(group: Group) -> tuple[Array, Boxes]:
        places = operand.read_address(group)
        refuse(is_local(places) | is_shared(places), errors.OutOfBounds, lambda _: OUT_OF_REACH)
        maps, tiles = operand.read(group), read_tile(group)
        corner = [read(group).astype(np.int64) for read in readers]
        _check_maps(group, maps, len(corner))
        enforce("tile", tiles % TILE_ALIGNMENT == 0, tiles % TILE_ALIGNMENT)
        enforce("corner", corner[0] * ELEMENT_BYTES[maps["elemtype"]] % UNIT_BYTES == 0, corner[0])
        if is_store:
            enforce("negative", np.min(corner, axis=0) >= 0, np.min(corner, axis=0))
        return maps, tensor_maps.lay_out(maps, corner, tiles)

    return read_boxes


def _check_maps(group: Group, maps: Array, rank: int) -> None:
    text = "gives TMA 128 bytes that are not a tensor map for this device\nPass an `nbgpu.TensorMap`."
    refuse(maps["marker"] != tensor_maps.MARKER, errors.KernelFault, lambda _: text)
    enforce("rank", maps["rank"] == rank - 1, maps["rank"] + 1)
    for what, is_used in {
        "an interleaved tensor map": maps["interleave_layout"] != 0,
        "a tensor map of tf32 or of elements narrower than a byte": maps["elemtype"] >= len(ELEMENTS),
        "this swizzle of a tensor map": (maps["swizzle_mode"] > 3) | (maps["swizzle_atomicity"] == 2),
        "tensor maps of different types in one instruction": maps["elemtype"] != maps["elemtype"][0],
    }.items():
        if is_used.any():
            raise NotSimulated(group.site, what)
    box, steps = maps["box_dim"][:, :rank], maps["element_stride"][:, :rank]
    row_bytes = box[:, 0] * ELEMENT_BYTES[maps["elemtype"]]
    swizzle = np.take(tensor_maps.SWIZZLES, maps["swizzle_mode"])
    is_bad = ((box < 1) | (box > 256) | (steps < 1) | (steps > 8)).any(axis=1) | (swizzle > 0) & (row_bytes > swizzle)
    is_bad |= (row_bytes | maps["global_address"] | np.bitwise_or.reduce(maps["global_stride"], axis=1)) % 16 != 0
    is_bad |= row_bytes * (box // np.maximum(steps, 1))[:, 1:].prod(axis=1) > bulk_copy.MOST_BYTES
    text = "uses a tensor map that was edited beyond TMA's limits\nThey are those that `nbgpu.TensorMap` checks."
    refuse(is_bad, errors.KernelFault, lambda _: text)


def _edges(boxes: Boxes, size: int) -> tuple[Array, Array, Array] | None:
    """A row may end within a unit. Returns each element's address, and which of such units are inside and outside."""
    is_partial = (boxes.inside_bytes % UNIT_BYTES != 0)[..., None]
    if not is_partial.any():
        return None
    steps = np.arange(0, UNIT_BYTES, size)
    is_inside, shape = steps < boxes.inside_bytes[..., None], (len(is_partial), -1)
    places = (boxes.tensor[..., None] + steps).reshape(shape)
    return places, (is_partial & is_inside).reshape(shape), (is_partial & ~is_inside).reshape(shape)


def _is_slack(group: Group, maps: Array, places: Array) -> Array:
    """Says which addresses lie past the end of a whole allocation, where a GPU always has some spare bytes."""
    allocations = map(group.machine.heap.find, maps["global_address"].tolist())
    ends = [
        item.address + item.size_bytes if item and item.span.stop == item.buffer.size_bytes else np.iinfo(np.int64).max
        for item in allocations
    ]
    return places >= np.array(ends)[:, None]


@helper(rf"cp\.async\.bulk\.tensor\.\dd(\.cta_group::[12])?\.shared::\w+\.global{OPTIONS}")
def load(form: Form, pairing: str, options: str) -> Run:
    tile, tensor, barrier, *rest = form.operands
    read_boxes = _box_reader(form, tensor, tile, is_store=False)
    delivery = Delivery(form, barrier, rest[0] if "multicast" in options else None, "::2" in pairing + options)
    reading = functools.partial(MemoryOperation, None, Mode.READS)  # Each takes a width, and an element's size.
    writing = functools.partial(MemoryOperation, address_operand(tile), Mode.WRITES)

    def run(group: Group) -> None:
        (maps, boxes), task = read_boxes(group), Task(group, TMA.load)
        size = int(ELEMENT_BYTES[maps["elemtype"][0]])
        data, bad = task.read(reading(UNIT_BYTES, size), boxes.tensor, boxes.inside_bytes == UNIT_BYTES)
        if edges := _edges(boxes, size):
            more, more_bad = task.read(reading(size, size), *edges[:2])
            data |= more.reshape(data.shape)
            bad = bad if more_bad is None else array_poison.first_of([bad, more_bad.reshape(data.shape)])
        if maps["fill_mode"].any():
            is_outside = np.arange(UNIT_BYTES) >= boxes.inside_bytes[..., None]
            data = np.where(is_outside & (maps["fill_mode"] != 0)[:, None, None], NAN_FILL, data)
        delivery.send(
            task,
            boxes.tile,
            boxes.exists,
            UNIT_BYTES * boxes.exists.sum(axis=1),
            lambda own, tiles, mask: own.write(writing(UNIT_BYTES, size), tiles, data, bad, mask),
        )

    return run


@helper(rf"cp\.async\.bulk\.tensor\.\dd\.global\.shared::cta(){OPTIONS}")
@helper(rf"cp\.reduce\.async\.bulk\.tensor\.\dd\.global\.shared::cta{REDUCTION}{OPTIONS}")
def store(form: Form, reduction: str, options: str) -> Run:
    tensor, tile = form.operands[:2]
    read_boxes = _box_reader(form, tensor, tile, is_store=True)
    reading = functools.partial(MemoryOperation, address_operand(tile), Mode.READS)
    writing = functools.partial(MemoryOperation, None, REDUCING if reduction else Mode.WRITES)

    def run(group: Group) -> None:
        maps, boxes = read_boxes(group)
        kind, size = ELEMENTS[maps["elemtype"][0]], int(ELEMENT_BYTES[maps["elemtype"][0]])
        if reduction and kind not in REDUCIBLE[reduction]:
            text = f"asks TMA to `{reduction}` {kind} elements\nIt can do that to {', '.join(REDUCIBLE[reduction])}."
            refuse(np.ones(len(maps), bool), errors.KernelFault, lambda _: text)
        first, second = bulk_copy.start_store(group, TMA)
        data, bad = first.read(reading(UNIT_BYTES, size), boxes.tile, boxes.exists)
        if bad is not None and size > 1:  # Bytes may be those of structs, with padding.
            stored = np.where(np.arange(UNIT_BYTES) < boxes.inside_bytes[..., None], bad, 0).reshape(len(maps), -1)
            lowest = stored[np.arange(len(maps)), np.argmax(stored != 0, axis=1)]
            group.demand(lowest, "is written to global memory")
        parts = [(UNIT_BYTES, boxes.tensor, boxes.inside_bytes == UNIT_BYTES, True)]
        if edges := _edges(boxes, size):  # The hardware writes the whole unit, so it spills into the row's padding.
            places, inside, outside = edges
            parts += [(size, places, inside, True), (size, places, outside & ~_is_slack(group, maps, places), False)]
        for width, places, mask, matters in parts:
            operation, shape = writing(width, size), (len(maps), -1, width)
            own = data.reshape(shape), bad.reshape(shape) if matters and bad is not None else None
            if reduction:
                bulk_copy.reduce(second, operation, reduction, kind, places, *own, mask, must_be_set=matters)
            else:
                second.write(operation, places, *own, mask)

    return run


@helper(r"tensormap\.replace\.tile\.(\w+)(?:\.global|\.(shared)::cta)?\.b1024\.b(32|64)")
def replace(form: Form, field: str, space: str, bits: str) -> Run:
    operand = MapOperand(form, address_operand(form.operands[0]), space)
    read = form.reader(form.operands[-1], f"u{bits}", "goes into a tensor map")
    index = (slice(None), constant(form.operands[1])) if FORMAT[field].shape else (slice(None),)

    def run(group: Group) -> None:
        maps = operand.read(group, must_be_set=False)
        maps[field][index], maps["marker"] = read(group), tensor_maps.MARKER
        operand.write(group, maps)

    return run


@helper(r"tensormap\.cp_fenceproxy\.global\.shared::cta\.tensormap::generic\.release\.(\w+)\.sync\.aligned")
def publish(form: Form, scope: str) -> Run:
    destination = MapOperand(form, address_operand(form.operands[0]), "")
    source = MapOperand(form, address_operand(form.operands[1]), "shared")

    def run(group: Group) -> None:
        group.synchronize_warps()
        destination.write(group, source.read(group))
        group.synchronize_warps()
        group.machine.call(waits.fence_all, group.threads, group.count, Fence.BLOCK if scope == "cta" else Fence.WIDE)

    return run
