"""Reads a texture for each thread."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nbgpu import errors
from nbgpu.dtypes import Array
from nbgpu.ptx.syntax import Address, Register, Vector
from nbgpu.ptx.textures import FACES, TextureUse
from nbgpu.simulator.codegen.form import Form, Run, Tagged
from nbgpu.simulator.codegen.table import Unknown, flatten, helper
from nbgpu.simulator.engine.group import Accesses, Group, MemoryOperation
from nbgpu.simulator.instructions.texture import filtering
from nbgpu.simulator.instructions.texture.coordinates import OUTSIDE, footprint, on_cube
from nbgpu.simulator.memory.textures import LIVE, SimulatedTexture
from nbgpu.simulator.reports import LaneFault
from nbgpu.simulator.state.access import Mode
from nbgpu.simulator.state.poison import ALL_BYTES, COMPUTED
from nbgpu.sizes import WORD_BYTES

CHANNELS = "rgba"
GATHER_ORDER = [2, 3, 1, 0]  # `tld4` goes counterclockwise from the lower left.


class Taps(NamedTuple):
    """The texels that some threads read. Each array has a row for each corner, and a column for each thread."""

    values: Array  # With a last axis of channels.
    poison: Array | None  # The same shape as `values`.


Sample = Callable[[Group, SimulatedTexture, Array], Tagged]


@helper(r"tex(?:\.base|\.(level|grad))?\.(?:(?:a?[12]d|3d|a?cube)\.v4\.[fsu]32\.f32|1d\.v4\.[fsu]32\.s32)")
def sample(form: Form, detail: str) -> Run:
    """With no mipmaps, a level of detail changes nothing."""
    use = TextureUse.of(form.opcode)

    def filtered(group: Group, texture: SimulatedTexture, coordinates: Array) -> Tagged:
        is_linear = texture.sampler.is_linear and not use.is_fetch
        taps, fractions = _taps(group, texture, use, coordinates, is_linear)
        if not is_linear:
            return filtering.as_read(taps.values[0], texture.sampler), _first(taps.poison)
        poison = None if taps.poison is None else _first(taps.poison * filtering.is_read(fractions)[..., None])
        result = filtering.blend(taps.values, fractions)
        return result, None if poison is None else np.where(poison, poison | COMPUTED, 0)

    return _for_each_texture(form, {"": 2, "level": 3, "grad": 4}[detail], filtered)


@helper(r"tld4\.([rgba])\.a?2d\.v4\.[fsu]32\.f32")
def gather(form: Form, channel: str) -> Run:
    use, index = TextureUse.of(form.opcode), CHANNELS.index(channel)

    def gathered(group: Group, texture: SimulatedTexture, coordinates: Array) -> Tagged:
        (values, poison), _ = _taps(group, texture, use, coordinates, is_linear=True)
        corners = filtering.as_read(values, texture.sampler)[GATHER_ORDER, :, index].T
        return corners, None if poison is None else poison[GATHER_ORDER, :, index].T

    return _for_each_texture(form, 2, gathered)


def _for_each_texture(form: Form, operand_count: int, read_texture: Sample) -> Run:
    match form.operands:
        case Vector(results, "{"), Address(Register() as handle, 0, (given,)), *rest if 2 + len(rest) == operand_count:
            use = TextureUse.of(form.opcode)
        case _:
            raise Unknown
    read_handles, write = form.reader(handle, "u64", "picks a texture"), form.table_writer(results, "b32")
    read_coordinates = [form.reader(item, "b32", "goes into an address") for item in flatten([given])[: use.rank]]

    def run(group: Group) -> None:
        handles, coordinates = read_handles(group), np.stack([read(group) for read in read_coordinates])
        values, poison = np.empty((group.count, 4), np.uint32), np.zeros((group.count, 4), np.int64)
        for number in [handles[0]] if (handles == handles[0]).all() else np.unique(handles):
            is_chosen = handles == number
            texture = _texture_for(use, int(number), is_chosen)
            try:
                values[is_chosen], its_poison = read_texture(group.part(is_chosen), texture, coordinates[:, is_chosen])
            except LaneFault as fault:
                is_chosen[is_chosen.copy()] = fault.mask
                raise LaneFault(is_chosen, fault.make) from None
            poison[is_chosen] = 0 if its_poison is None else its_poison
        write(group, values, poison if poison.any() else None)

    return run


def _texture_for(use: TextureUse, handle: int, threads: Array) -> SimulatedTexture:
    """A GPU would give garbage for each of these mistakes, or end the context."""
    if (texture := LIVE.get(handle)) is None:
        headline = f"gives {use.function} a number that is no texture object, or one that has been destroyed"
        cure = "Pass an `nbgpu.Texture`, or what cudaCreateTextureObject gave."
        raise LaneFault.plain(threads, errors.KernelFault, headline, cure)
    layout, gives_floats = texture.layout, texture.layout.dtype.kind == "f" or texture.sampler.scales_integers
    if gives_floats != (use.result == "f32") and layout.dtype.itemsize < 4:  # Whole words may be meant as bits.
        kinds = ("floats", "integers") if gives_floats else ("integers", "floats")
        cure = f"Check the type in {use.function}<...>, and the texture's read mode."
        raise LaneFault.plain(threads, errors.KernelFault, f"reads a texture of {kinds[0]} as {kinds[1]}", cure)
    suited = TextureUse(layout.geometry, "", layout.resource == "linear")
    if suited.function != use.function and not (_is_plane(suited) and _is_plane(use)):
        headline = f"gives {use.function} a texture that was made for {suited.function}"
        raise LaneFault.plain(threads, errors.KernelFault, headline, "Make the call suit the texture's dimensions.")
    return texture


def _is_plane(use: TextureUse) -> bool:
    """To the hardware these are one kind of texture. A missing coordinate or layer is zero."""
    return use.geometry in ("2d", "a2d") or (use.geometry == "1d" and not use.is_fetch)


def _taps(
    group: Group, texture: SimulatedTexture, use: TextureUse, coordinates: Array, is_linear: bool
) -> tuple[Taps, list[Array]]:
    """Also returns how far each thread is toward the higher corner, along each axis that is filtered."""
    layout, sampler = texture.layout, texture.sampler
    steps = (layout.texel_bytes, layout.row_bytes, layout.row_bytes * layout.extent[1])
    layers = np.zeros(group.count, np.int64)
    if use.is_layered:
        count = layout.extent[2] // (FACES if use.is_cube else 1)
        layers, coordinates = np.minimum(coordinates[0], count - 1).astype(np.int64), coordinates[1:]
    rows = [row.view(np.int32 if use.is_fetch else np.float32) for row in coordinates]
    rows += [np.zeros_like(rows[0])] * (use.function == "tex1D")  # A line is an image of one row.
    if use.is_cube:
        faces, *rows = on_cube(*rows)
        layers, sampler = layers * FACES + faces, sampler._replace(is_normalized=True)
    starts = texture.address + layers * steps[2]
    axes = [
        footprint(row, size, mode, sampler.is_normalized, is_linear)
        for row, size, mode in zip(rows, layout.extent, sampler.address)
    ]
    corners = np.array([corner[::-1] for corner in itertools.product(*(indices for indices, _ in axes[::-1]))])
    is_border = (corners == OUTSIDE).any(axis=1)
    addresses = starts + sum(corners[:, axis] * steps[axis] for axis in range(len(axes)))
    return _read(group, texture, addresses, is_border), [fraction for _, fraction in axes]


def _read(group: Group, texture: SimulatedTexture, addresses: Array, is_border: Array) -> Taps:
    layout, is_read = texture.layout, ~is_border
    # A CUDA array's texels lie in an order of the GPU's own, so a profile of our rows would mislead.
    is_profiled = any(plugin.runs_plain_build for plugin in group.machine.plugins)
    mode = Mode.UNOBSERVED if is_profiled and layout.resource == "array" else Mode.READS
    operation = MemoryOperation(None, mode, layout.texel_bytes, layout.dtype.itemsize)
    threads = np.broadcast_to(group.threads, addresses.shape)[is_read]
    data, words = Accesses(group, operation, addresses[is_read], threads).read()
    values = np.zeros((*addresses.shape, layout.channels), layout.dtype)
    if layout.resource != "linear":
        values[is_border] = filtering.border_of(texture.sampler, layout.dtype)[: layout.channels]
    values[is_read] = data.view(layout.dtype)
    if words is None:
        return Taps(values, None)
    poison, size = np.zeros((*addresses.shape, 4), np.int64), layout.dtype.itemsize
    for channel in range(layout.channels):
        word, first = divmod(channel * size, WORD_BYTES)
        is_bad = words[:, word] >> first & (1 << size) - 1 != 0
        poison[is_read, channel] = np.where(is_bad, words[:, word] | ALL_BYTES, 0)
    return Taps(values, poison)


def _first(poison: Array | None) -> Array | None:
    """Returns the poison of the first corner that has any."""
    return None if poison is None else np.take_along_axis(poison, np.argmax(poison != 0, axis=0)[None], axis=0)[0]
