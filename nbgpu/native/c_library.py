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

_FUNCTIONS: dict[str, ctypes.CDLL] = {}


def declare(name: str, result: Any, *parameters: Any, library: ctypes.CDLL = LIBRARY) -> Function[Any]:
    """It must be called before the first build."""
    _FUNCTIONS[name] = library
    return Function(f"c.{name}", parameters, result)


calloc = declare("calloc", U64, U64, U64)
free = declare("free", None, U64)
memset = declare("memset", U64, U64, U32, U64)
memmove = declare("memmove", U64, U64, U64, U64)
madvise = declare("madvise", S32, U64, U64, U32) if sys.platform == "linux" else None

# The same two, for Python to share memory with native code.
allocate_zeros = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_uint64, ctypes.c_uint64)(("calloc", LIBRARY))
release = ctypes.CFUNCTYPE(None, ctypes.c_uint64)(("free", LIBRARY))


def function_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def symbols() -> dict[str, int]:
    declared = {f"c.{name}": function_address(library, name) for name, library in _FUNCTIONS.items()}
    return declared | {name: function_address(LIBRARY, name) for name in IMPLIED}
