"""C's `printf` formats, as the driver applies them."""

import functools
import math
import re
import struct
from collections.abc import Callable

CONVERSION = re.compile(rb"%([-+ #0]*)(\*|\d{0,4})(?:\.(\*|\d{0,4}))?(hh|h|ll|l|z|j|t|L|)([diuoxXcspeEfFgGaA%])")
INTEGER_BYTES = {b"hh": 1, b"h": 2, b"": 4, b"l": struct.calcsize("l")}
DIGITS = {"d": "d", "i": "d", "u": "d", "o": "o", "x": "x", "X": "X"}
Conversion = tuple[str, int | str, int | str | None, int, str]  # Flags, width, precision, size and letter.


def format_text(template: bytes, take: Callable[[int], bytes], string_at: Callable[[int], bytes]) -> bytes:
    """`take` returns the next argument of a given size."""

    def integer(size_bytes: int, is_signed: bool) -> int:
        return int.from_bytes(take(max(size_bytes, 4))[:size_bytes], "little", signed=is_signed)

    def convert(flags: str, width: int | str, precision: int | str | None, size_bytes: int, letter: str) -> bytes:
        if letter == "%":
            return b"%"
        width = integer(4, True) if isinstance(width, str) else width
        precision = integer(4, True) if isinstance(precision, str) else precision
        precision = None if precision is not None and precision < 0 else precision
        prefix, pads_with_zeros = "", False
        if letter in DIGITS:
            prefix, text = _integer(integer(size_bytes, letter in "di"), flags, precision, letter)
            pads_with_zeros = precision is None
        elif letter == "c":
            text = take(4)[:1].decode("latin-1")
        elif letter in "sp":
            address = integer(8, False)
            text = (
                (f"{address:#x}" if address else "(nil)")
                if letter == "p"
                else string_at(address)[:precision].decode("latin-1")
            )
        else:
            (value,) = struct.unpack("<d", take(8))
            prefix, text = _sign(math.copysign(1, value) < 0, flags), _float(abs(value), flags, precision, letter)
            pads_with_zeros = math.isfinite(value)
        if "-" in flags or width < 0:
            return (prefix + text).ljust(abs(width)).encode("latin-1")
        return (
            prefix + text.rjust(width - len(prefix), "0")
            if pads_with_zeros and "0" in flags
            else (prefix + text).rjust(width)
        ).encode("latin-1")

    return b"".join([part if isinstance(part, bytes) else convert(*part) for part in _parse(template)])


@functools.lru_cache(maxsize=64)
def _parse(template: bytes) -> list[bytes | Conversion]:
    def number(text: bytes) -> int | str:
        return "*" if text == b"*" else int(text or 0)

    parts: list[bytes | Conversion] = []
    start = 0
    for match in CONVERSION.finditer(template):
        flags, width, precision, length, letter = match.groups()
        numbers = number(width), None if precision is None else number(precision), INTEGER_BYTES.get(length, 8)
        parts += [template[start : match.start()], (flags.decode(), *numbers, letter.decode())]
        start = match.end()
    return [*parts, template[start:]]


def _sign(is_negative: bool, flags: str) -> str:
    return "-" if is_negative else "+" if "+" in flags else " " if " " in flags else ""


def _integer(value: int, flags: str, precision: int | None, letter: str) -> tuple[str, str]:
    digits = (format(abs(value), DIGITS[letter]) if value or precision != 0 else "").rjust(precision or 0, "0")
    if "#" in flags and letter == "o" and not digits.startswith("0"):
        return "", "0" + digits
    if "#" in flags and letter in "xX" and value:
        return "0" + letter, digits
    return _sign(value < 0, flags) if letter in "di" else "", digits


def _float(value: float, flags: str, precision: int | None, letter: str) -> str:
    if letter not in "aA" or not math.isfinite(value):
        python_letter = {"a": "f", "A": "F"}.get(letter, letter)
        return format(value, f"{'#' if '#' in flags else ''}.{6 if precision is None else precision}{python_letter}")
    digits, _, exponent = value.hex()[2:].replace(".", "").partition("p")
    digits = digits.ljust(14, "0")
    if precision is None:
        digits = digits[0] + digits[1:].rstrip("0")
    elif precision < 13:
        quotient, remainder = divmod(int(digits, 16), unit := 16 ** (13 - precision))
        digits = f"{quotient + (2 * remainder + quotient % 2 > unit):0{precision + 1}x}"
    fraction = digits[1:].ljust(precision or 0, "0")
    text = f"0x{digits[0]}{'.' if fraction else ''}{fraction}p{exponent}"
    return text.upper() if letter == "A" else text
