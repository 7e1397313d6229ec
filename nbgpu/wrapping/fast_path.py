"""Remembers translations, so that a later launch on contiguous device arrays has only to put its values in place."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbgpu.recent import keep_latest
from nbgpu.runtime.interop.extractors import ADDRESS_TO_READ, TO_READ
from nbgpu.runtime.kernel import Kernel, LaunchFunction
from nbgpu.wrapping.front_end import FrontEnd, Translation

ALIGNMENT_BYTES = 16  # The most that a front end tells its compiler of.
MOST_REMEMBERED = 1024


class CachedTranslation(NamedTuple):
    kernel: Kernel
    launch: LaunchFunction  # It lacks only `grid_dim`.
    pick: Callable[[Sequence[Any]], Sequence[Any]]  # Takes a call's values and then `fixed`.
    fixed: Sequence[Any]


class TranslationCache:
    """Owns the translations of one function on one device."""

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end = front_end
        self.repeats: dict[object, CachedTranslation] = {}
        self._exact = functools.cache(self._which_are_exact)

    def key(self, args: Sequence[Any], named: dict[str, Any]) -> object:
        """Returns all that a call's translation depends on. Raises `LookupError` for a call that is unusual."""
        front_end, key = self._front_end, [*named]
        addresses = set()
        for value, is_exact in zip((*args, *named.values()), self._exact(len(args), *named), strict=False):
            kind = type(value)
            traits: Any
            if is_exact or value is None:
                traits = kind, value
            elif kind is int:
                traits = front_end.integer_traits(value)
            elif kind is float or kind is bool:
                traits = kind
            elif kind in ADDRESS_TO_READ:
                layout, address, _ = TO_READ[kind](value)
                traits = (
                    layout,
                    address % ALIGNMENT_BYTES,
                    address in addresses,
                    front_end.passes_shapes and value.shape,
                )
                addresses.add(address)
            else:
                raise LookupError
            key.append(traits)
        return len(args), *key

    def remember(self, key: object, given: Sequence[str], translation: Translation, launch: LaunchFunction) -> None:
        """`given` names the call's values."""
        if translation.origins is None or len(translation.args) < 2:  # `itemgetter` gives no tuple for fewer.
            return
        places = [
            given.index(name) if name in given else len(given) + index for index, name in enumerate(translation.origins)
        ]
        fixed = [None if place < len(given) else value for place, value in zip(places, translation.args)]
        options = {name: value for name, value in translation.named.items() if name != "grid_dim"}
        repeat = CachedTranslation(
            translation.kernel, functools.partial(launch, **options), operator.itemgetter(*places), fixed
        )
        keep_latest(self.repeats, key, repeat, MOST_REMEMBERED)

    def _which_are_exact(self, count: int, *keywords: str) -> list[bool]:
        """Constants and options count by their values."""
        names, constants = self._front_end.names, self._front_end.constants
        return [name in constants or name not in names for name in (*names[:count], *keywords)]
