"""Decides whether a candidate's results are the reference's."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from nbgpu.dtypes import Array
from nbgpu.errors import ArgumentError
from nbgpu.measure.arguments import array_of, download, map_leaves
from nbgpu.runtime.device_array import DeviceArray
from nbgpu.wording import describe

THE_OUTPUT = ""  # Stands for the name of the one array that a kernel writes.
RELATIVE_TOLERANCES = {64: 1e-9, 32: 1e-4, 16: 2e-2, 8: 0.25}  # By a float's bits. A sum's order may differ.

Expected = Mapping[str, Array]


class Tolerance(NamedTuple):
    relative: float | None
    absolute: float | None


def expected_from(reference: Any, args: Sequence[Any], names: Sequence[str]) -> Expected:
    """A function gets NumPy copies of the arguments, if it has parameters. It returns what is expected, or else writes
    it into them."""
    if callable(reference):
        before, after = map_leaves(_host_copy, list(args)), map_leaves(_host_copy, list(args))
        reference = reference(*_taken_by(reference, after, names))
        if reference is None:
            reference = {
                name: new
                for name, old, new in zip(names, before, after)
                if isinstance(new, np.ndarray) and old.tobytes() != new.tobytes()
            }
            if not reference:
                raise ArgumentError(
                    "the reference returned nothing, and changed none of its arguments\n"
                    "  Return the expected array, or start the outputs from zeros."
                )
    arrays = reference if isinstance(reference, Mapping) else {THE_OUTPUT: reference}
    expected = {str(name): np.asarray(_host_copy(array)) for name, array in arrays.items()}
    if not expected or any(array.dtype.kind in "OSU" for array in expected.values()):
        raise ArgumentError(
            f"reference must be an array, a dict of them by parameter, or a function, but got {describe(reference)}"
        )
    return expected


def _taken_by(function: Any, args: Sequence[Any], names: Sequence[str]) -> Sequence[Any]:
    try:
        signature = inspect.signature(function)
    except ValueError:  # Many built-in functions have none.
        return args
    for attempt in (args, ()):
        with contextlib.suppress(TypeError):
            signature.bind(*attempt)
            return attempt
    raise ArgumentError(
        f"the reference takes {signature}, but is called with all the kernel's arguments: ({', '.join(names)})\n"
        "  Give it the same parameters or none, or pass the expected array itself."
    )


def match_outputs(expected: Expected, before: Expected, after: Expected) -> Expected:
    """Returns `expected` by the names of the outputs."""
    if THE_OUTPUT in expected:
        wanted = expected[THE_OUTPUT]
        fits = [name for name, array in after.items() if array.size == wanted.size]
        changed = [name for name in fits if before[name].tobytes() != after[name].tobytes()]
        if not changed:
            changed = [name for name in fits if not difference(name, after[name], wanted, Tolerance(None, None))][-1:]
        if len(changed or fits[-1:]) != 1:
            sizes = ", ".join(f"`{name}` has {array.size}" for name, array in after.items()) or "there are none"
            if not fits:
                raise ArgumentError(f"the reference has {wanted.size} elements, and no output has as many: {sizes}")
            raise ArgumentError(
                f"the reference has {wanted.size} elements, which does not single out one of the outputs: {sizes}\n"
                '  Name it, as in reference={"output": expected}.'
            )
        return {(changed or fits)[-1]: wanted}
    for name in expected:
        if name not in after:
            raise ArgumentError(f"the reference has `{name}`, but the kernel's outputs are: {', '.join(after)}")
    return expected


def difference(name: str, actual: Array, expected: Array, tolerance: Tolerance) -> str:
    """Says how the two differ, or returns an empty text."""
    if actual.size != expected.size:
        return f"{name} has {actual.size} elements, expected {expected.size}"
    expected = expected.reshape(actual.shape)
    if actual.dtype.names:
        parts = (difference(f"{name}.{part}", actual[part], expected[part], tolerance) for part in actual.dtype.names)
        return next(filter(None, parts), "")
    is_wrong = actual != expected
    if is_wrong.any() and actual.dtype.type is not np.void:
        is_wrong = is_wrong & ~_is_close(actual, expected, tolerance)
    if not is_wrong.any():
        return ""
    index = np.unravel_index(np.argmax(is_wrong), actual.shape)
    place = f"[{', '.join(map(str, index))}]" if index else ""
    count = f"{np.count_nonzero(is_wrong):,} of {actual.size:,} differ"
    return f"{name}{place} is {actual[index]!s}, expected {expected[index]!s} ({count})"


def _is_close(actual: Array, expected: Array, tolerance: Tolerance) -> Array:
    relative, absolute = tolerance
    if actual.dtype.kind in "biu":
        if relative is None and absolute is None:
            return np.zeros(actual.shape, bool)
        relative, absolute = relative or 0, absolute or 0
    elif relative is None:
        relative = RELATIVE_TOLERANCES[ml_dtypes.finfo(actual.dtype).bits]
    wide = np.complex128 if actual.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        actual, expected = actual.astype(wide), expected.astype(wide)
        if absolute is None:  # Where terms cancel, the error is that of the terms, not of the small result.
            sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
            absolute = relative * float(np.median(sizes)) if sizes.size else 0
        return np.isclose(actual, expected, relative, absolute, equal_nan=True)


def _host_copy(value: Any) -> Any:
    array = array_of(value)
    return value if array is None else download(array) if isinstance(array, DeviceArray) else np.array(array)
