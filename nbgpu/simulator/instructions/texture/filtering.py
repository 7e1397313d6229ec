"""From texels to the four words that an instruction gives. Arrays of texels have a row for each corner."""

from typing import Any

import numpy as np

from nbgpu.dtypes import Array, DType
from nbgpu.ptx.textures import SamplerState
from nbgpu.simulator.instructions.texture.coordinates import ONE

QUAD = 4  # The hardware blends so many texels at a time: a volume takes two turns.
GUARD_BITS = 4  # What a texel keeps below the last place of its quad's largest.
NAN_BITS = {2: 0x7FFFE000, 4: 0x7FFFFFFF}  # By the size of a channel.


def border_of(sampler: SamplerState, dtype: DType) -> Array:
    """Returns the border's color as a texel of four channels."""
    color = np.array(sampler.border, np.float32)
    if dtype.kind == "f":
        nearest = color.astype(dtype)
        return np.where(np.abs(nearest) > np.abs(color), np.nextafter(nearest, dtype.type(0)), nearest)
    if not sampler.scales_integers:
        return color.view(np.uint32).astype(dtype)
    most = np.iinfo(dtype).max
    steps = most + 1 << GUARD_BITS
    cut = np.trunc(np.clip(np.nan_to_num(color), -(dtype.kind == "i"), 1).astype(np.float64) * steps) / steps
    return np.round(cut * most).astype(dtype)


def as_read(texels: Array, sampler: SamplerState) -> Array:
    if sampler.scales_integers:
        return _words(np.maximum(texels / np.iinfo(texels.dtype).max, -1).astype(np.float32))
    return _words(texels.astype(np.float32 if texels.dtype.kind == "f" else np.int32))


def is_read(fractions: list[Array]) -> Array:
    """Says which corners take part. Along an axis whose fraction is zero, the higher ones do not."""
    corners = np.ones((1, len(fractions[0])), bool)
    for fraction in fractions:
        corners = np.concatenate([corners, corners & (fraction != 0)])
    return corners


def blend(texels: Array, fractions: list[Array]) -> Array:
    weights = _weights(fractions)[..., None]
    if texels.dtype.kind != "f":
        return _words(_blend_integers(texels, weights))
    values = np.where(is_read(fractions)[..., None], _flushed(texels.astype(np.float64)), -0.0)
    is_finite = np.isfinite(values)
    result = _blend_floats(np.where(is_finite & (weights > 0), values, 0), weights, np.finfo(texels.dtype))
    # An infinity, a NaN or a zero's sign counts even where its weight has been rounded to nothing.
    result = np.where(is_finite.all(axis=0), result, np.where(is_finite, 0, values).sum(axis=0))
    result = np.where((result == 0) & np.signbit(values).all(axis=0), -0.0, result).astype(np.float32)
    return _words(np.where(np.isnan(result), np.uint32(NAN_BITS[texels.itemsize]).view(np.float32), result))


def _weights(fractions: list[Array]) -> Array:
    """Returns a row for each corner, with x the quickest to change. Each split is rounded, so they add up to `ONE`."""
    x, y, z = [*fractions, *[np.zeros_like(fractions[0])] * 2][:3]
    weights = []
    for total in (ONE - z, z):
        right = (total * x + ONE // 2) // ONE
        upper_left, upper_right = ((total - right) * y + ONE // 2 - 1) // ONE, (right * y + ONE // 2) // ONE
        weights += [total - right - upper_left, right - upper_right, upper_left, upper_right]
    return np.array(weights[: 1 << len(fractions)])


def _blend_integers(texels: Array, weights: Array) -> Array:
    """The result has 16 bits, whatever the texels have."""
    total, is_signed = (texels * weights).sum(axis=0), texels.dtype.kind == "i"
    if texels.itemsize == 2:
        result = (total + ONE // 2) // ONE
    elif is_signed:
        result = total + ((total >> 4) + (total >> 12) + 4 >> 3)  # Nearly 32767 / (127 * 256) times as much.
    else:
        result = total + (total + ONE // 2) // ONE
    return np.maximum(result / (32767 if is_signed else 65535), -1).astype(np.float32)


def _blend_floats(values: Array, weights: Array, facts: "np.finfo[Any]") -> Array:
    """Each quad is summed in fixed point, on the scale of its largest texel. The result has the texels' precision."""
    digits = facts.nmant + 1
    quads, weights = (item.reshape(-1, min(QUAD, len(item)), *item.shape[1:]) for item in (values, weights))
    exponents = np.frexp(np.maximum(np.abs(quads).max(axis=1), facts.smallest_normal))[1]
    unit = np.ldexp(1.0, exponents - digits - GUARD_BITS)[:, None]
    sums = (np.trunc(quads / unit) * unit * weights).sum(axis=1) / ONE
    if len(sums) > 1:  # Two are added on a scale that moves four bits at a time.
        scale = (exponents.max(axis=0) + 2) // 4 * 4 - 2
        unit = np.ldexp(1.0, scale - digits - GUARD_BITS) / ONE
        sums = np.floor(sums / unit) * unit
    total = sums.sum(axis=0)
    last_place = np.ldexp(1.0, np.maximum(np.frexp(total)[1], facts.minexp + 1) - digits)
    return _flushed(np.sign(total) * np.floor(np.abs(total) / last_place + 0.5) * last_place)


def _flushed(values: Array) -> Array:
    return np.where(np.abs(values) < np.finfo(np.float32).smallest_normal, 0 * values, values)


def _words(values: Array) -> Array:
    """The channels that a texel lacks are zero."""
    words = np.zeros((*values.shape[:-1], 4), np.uint32)
    words[..., : values.shape[-1]] = values.view(np.uint32)
    return words
