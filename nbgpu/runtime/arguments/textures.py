"""The parameters that a kernel reads as textures. Their C++ type is only an integer, so only the PTX tells."""

import functools
from typing import Any

from nbgpu.compiler.build import Entry
from nbgpu.ptx.textures import uses_of
from nbgpu.runtime.scalars import Mismatch
from nbgpu.runtime.texture import TextureUses


def texture_uses(entry: Entry, offset: int) -> TextureUses:
    """Returns the ways in which the kernel may read the word at an offset among its arguments."""
    uses = _uses(entry)
    return uses.get(offset) or uses.get(None, ())


def explained(entry: Entry, offset: int, value: Any, mismatch: Mismatch) -> Mismatch:
    """Returns a better reason, if an array was given in place of a texture."""
    if getattr(value, "ndim", 0) and offset in _uses(entry):
        return Mismatch("needs a Texture, but got an array", "Make one with nbgpu.Texture(array).")
    return mismatch


@functools.lru_cache(maxsize=256)
def _uses(entry: Entry) -> dict[int | None, TextureUses]:
    return uses_of(entry.build.binary.program, entry.function)
