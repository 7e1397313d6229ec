"""Makes Python's builtins of native functions. A call of one takes a tenth as long as a call through ctypes.

The function takes `self`, the address and the count of the arguments, and a tuple of the keywords or else zero. It runs
with the GIL held. `self` is an `Owned` record, so the same machine code serves any number of builtins.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from nbgpu.native import cpython
from nbgpu.native.control import count, otherwise, ret, when
from nbgpu.native.cpython import ABSENT, Object, Owned
from nbgpu.native.functions import Function, function
from nbgpu.native.records import Items, load, scratch
from nbgpu.native.values import S32, U64

FASTCALL_WITH_KEYWORDS = 0x82
BUFFER_BYTES = 80  # The size of a `Py_buffer`, which starts with the buffer's address.
MOST_WORDS = 4
C_FUNCTION = Function("c_function", [U64] * MOST_WORDS, S32)  # One with fewer parameters ignores the rest.

_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _Definition(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def builtin(native: Function[Object], owned: Owned) -> Callable[..., Any]:
    return _new_builtin(_definition_of(native), owned, None)


def c_function(address: int, *first_words: int) -> functools.partial[int]:
    """Returns a call of a C function that takes up to four words and returns an `int`. Other threads run meanwhile.

    Each word is given as an unsigned number, or as a contiguous buffer, which stands for its address.
    """
    return functools.partial(_c_caller(), address, *first_words)


@functools.cache
def _c_caller() -> Callable[..., int]:
    return builtin(_call_c, ABSENT)


@functools.cache
def _definition_of(native: Function[Object]) -> int:
    from nbgpu.native import jit  # LLVM takes a while to import.

    code = jit.build_functions(native)
    definition = _Definition(native.name.encode(), code.address_of(native.name), FASTCALL_WITH_KEYWORDS)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((definition, code)))  # A builtin may be used until Python has ended.
    return ctypes.addressof(definition)


@function
def _call_c(_: Object, arguments: U64, argument_count: U64, keywords: Object) -> Object:
    values, words, view = Items(U64, arguments), Items(U64, scratch(8 * (1 + MOST_WORDS))), scratch(BUFFER_BYTES)
    for index in count(argument_count):
        value = Object(values[index])
        with when(value.type == Object(values[0]).type):  # It is an `int`, as the function's address is.
            words[index] = cpython.as_unsigned(value)
        with otherwise():
            with when(cpython.get_buffer(value, view, 0) != 0):
                ret(Object(0))
            words[index] = load(U64, view)
            cpython.release_buffer(view)
    with when(cpython.pending_error().exists):
        ret(Object(0))
    thread = cpython.release_gil()
    status = C_FUNCTION.call_at(*(words[index] for index in range(1 + MOST_WORDS)))
    cpython.acquire_gil(thread)
    return cpython.new_int(status)
