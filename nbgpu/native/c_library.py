"""The functions of the host's C library that native code calls."""

import ctypes
import sys
from typing import Any

from nbgpu.native.functions import Function
from nbgpu.native.values import S32, U32, U64

LIBRARY = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
# LLVM calls these by itself, where a processor lacks an instruction.
IMPLIED = (
    *("memcpy", "memset", "memmove"),
    *(name + suffix for name in ("fma", "rint", "trunc", "floor", "ceil") for suffix in ("", "f")),
)

_FUNCTIONS: list[str] = []


def _declare(name: str, result: Any, *parameters: Any) -> Function[Any]:
    _FUNCTIONS.append(name)
    return Function(f"c.{name}", parameters, result)


calloc = _declare("calloc", U64, U64, U64)
free = _declare("free", None, U64)
memset = _declare("memset", U64, U64, U32, U64)
memmove = _declare("memmove", U64, U64, U64, U64)
madvise = _declare("madvise", S32, U64, U64, U32) if sys.platform == "linux" else None

# The same two, for Python to share memory with native code.
allocate_zeros = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_uint64, ctypes.c_uint64)(("calloc", LIBRARY))
release = ctypes.CFUNCTYPE(None, ctypes.c_uint64)(("free", LIBRARY))


def symbols() -> dict[str, int]:
    names = {f"c.{name}": name for name in _FUNCTIONS} | {name: name for name in IMPLIED}
    return {symbol: ctypes.cast(LIBRARY[name], ctypes.c_void_p).value or 0 for symbol, name in names.items()}
