"""How messages and reports spell values, counts and figures, and lay out rows."""

import numbers

import numpy as np

DIVIDER = " ¦ "  # All that depends on the device comes after it.


def with_cure(problem: str, cure: str) -> str:
    """Returns a message whose second line is the cure, if there is one."""
    return f"{problem}\n  {cure}" if cure else problem


def describe(value: object) -> str:
    """Returns what a message calls a value that it was given, as in "but got a list"."""
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with shape {value.shape}"
    if isinstance(value, int) and value.bit_length() > 128:
        return f"a number of {value.bit_length()} bits"
    if value is None or isinstance(value, numbers.Number | np.generic):
        return str(value)
    if isinstance(value, str):
        return f"the string {value[:40]!r}"
    name = type(value).__name__
    return f"{'an' if name[0] in 'AEIOaeio' else 'a'} {name}"


def plural(count: int, noun: str) -> str:
    return noun if count == 1 else f"{noun}s"


def counted(count: int, noun: str) -> str:
    """Returns such as `1 block` or `1,024 blocks`."""
    return f"{count:,} {plural(count, noun)}"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(milliseconds: float, spread_ms: float | None = None) -> str:
    """Spells a time in the unit that suits it, and any spread in the same."""
    unit, scale = ("µs", 1e3) if milliseconds < 1 else ("ms", 1) if milliseconds < 1e3 else ("s", 1e-3)
    digits = 2 if milliseconds * scale < 100 else 1
    spread = "" if spread_ms is None else f" ± {spread_ms * scale:.{digits}f}"
    return f"{milliseconds * scale:.{digits}f} {unit}{spread}"


def estimated(time: str) -> str:
    return f"{time} (estimate)"


def aligned(title: str, summary: str, rows: list[tuple[str, str]]) -> str:
    width = max((len(label) for label, _ in rows), default=0)
    return "\n".join([f"{title}{DIVIDER}{summary}", *(f"  {label:{width}}{DIVIDER}{text}" for label, text in rows)])
