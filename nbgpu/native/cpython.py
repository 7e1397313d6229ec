"""The part of CPython's C API that native code calls, and records that refer to Python's objects."""

import ctypes
from typing import Any, NamedTuple, TypeVar

from nbgpu.native.c_library import declare
from nbgpu.native.control import Variable, when
from nbgpu.native.functions import Function
from nbgpu.native.records import Record, load
from nbgpu.native.values import F64, S32, S64, U64, Bool


class Object(U64):
    """The address of a Python object. Zero stands for none, and as a result for an exception."""

    @property
    def exists(self) -> Bool:
        return self != 0

    @property
    def type(self) -> "Object":
        """Every object's header ends with it."""
        return load(Object, U64(self) + (object.__basicsize__ - 8))


def _api(name: str, result: Any, *parameters: Any) -> Function[Any]:
    return declare(name, result, *parameters, library=ctypes.pythonapi)


# These return a new reference.
call = _api("PyObject_Call", Object, Object, Object, Object)
call_bare = _api("PyObject_CallNoArgs", Object, Object)
call_with = _api("PyObject_CallOneArg", Object, Object, Object)
vectorcall = _api("PyObject_Vectorcall", Object, Object, U64, U64, Object)
get_attribute = _api("PyObject_GetAttr", Object, Object, Object)
new_bytes = _api("PyBytes_FromStringAndSize", Object, U64, U64)
new_int = _api("PyLong_FromLongLong", Object, S64)
new_tuple = _api("PyTuple_New", Object, U64)
next_item = _api("PyIter_Next", Object, Object)
frame_code, frame_globals, outer_frame = (
    _api(f"PyFrame_Get{name}", Object, Object) for name in ("Code", "Globals", "Back")
)
# These return a borrowed one.
current_frame = _api("PyEval_GetFrame", Object)
list_item = _api("PyList_GetItem", Object, Object, U64)
dict_item = _api("PyDict_GetItem", Object, Object, Object)
tuple_item = _api("PyTuple_GetItem", Object, Object, U64)
pending_error = _api("PyErr_Occurred", Object)

incref = _api("Py_IncRef", None, Object)
decref = _api("Py_DecRef", None, Object)  # It takes zero too.
# These two take over the item's reference.
set_tuple_item, set_list_item = (_api(f"Py{kind}_SetItem", S32, Object, U64, Object) for kind in ("Tuple", "List"))
tuple_length, list_length, bytes_length = (_api(f"Py{kind}_Size", S64, Object) for kind in ("Tuple", "List", "Bytes"))
bytes_address = _api("PyBytes_AsString", U64, Object)
as_signed, as_unsigned = _api("PyLong_AsLongLong", U64, Object), _api("PyLong_AsUnsignedLongLong", U64, Object)
as_float = _api("PyFloat_AsDouble", F64, Object)
frame_instruction, current_thread = _api("PyFrame_GetLasti", S32, Object), _api("PyThread_get_thread_ident", U64)
truth = _api("PyObject_IsTrue", S32, Object)
get_buffer, release_buffer = _api("PyObject_GetBuffer", S32, Object, U64, S32), _api("PyBuffer_Release", None, U64)
_error_matches, _clear_error = _api("PyErr_ExceptionMatches", S32, Object), _api("PyErr_Clear", None)
fetch_error = _api("PyErr_Fetch", None, U64, U64, U64)
normalize_error = _api("PyErr_NormalizeException", None, U64, U64, U64)
set_traceback = _api("PyException_SetTraceback", S32, Object, Object)
release_gil, acquire_gil = _api("PyEval_SaveThread", U64), _api("PyEval_RestoreThread", None, U64)
_compare = _api("PyObject_RichCompareBool", S32, Object, Object, S32)
_EQUAL = 2

Kind = TypeVar("Kind", bound=Record)


def are_equal(first: Object, second: Object) -> Bool:
    """False after an exception too."""
    return _compare(first, second, _EQUAL) == 1


def is_true(result: Object) -> Bool:
    """Takes over the result of a call. Like `is_false`, it gives False after an exception."""
    return _truth_of(result) == 1


def is_false(result: Object) -> Bool:
    return _truth_of(result) == 0


def _truth_of(result: Object) -> S32:
    verdict = Variable(S32(-1))
    with when(result.exists):
        verdict.value = truth(result)
        decref(result)
    return verdict.value


def clear_error_of(kind: Object) -> Bool:
    """Clears a pending exception of that class. Says whether none is left."""
    with when(pending_error().exists), when(_error_matches(kind) != 0):
        _clear_error()
    return ~pending_error().exists


def tuple_of(*items: Object) -> Object:
    """Takes over the items' references. Any may stand for an exception, and then so does the result."""
    result = Variable(new_tuple(len(items)))
    for index, item in enumerate(items):
        with when(result.value.exists):
            set_tuple_item(result.value, index, item)
    with when(pending_error().exists):
        decref(result.value)
        result.value = Object(0)
    return result.value


class Owned(NamedTuple):
    """A record that Python has made, and what its fields refer to."""

    address: int
    kept: object


ABSENT = Owned(0, None)  # For a field that refers to nothing.


def own(kind: type[Record], **fields: Any) -> Owned:
    """A field of `Object` takes any object, and one that holds an address takes an `Owned`."""
    content, members = kind.struct(), vars(kind)
    for name, value in fields.items():
        is_object = members[name].kind is Object
        setattr(content, name, value.address if type(value) is Owned else id(value) if is_object else value)
    return Owned(ctypes.addressof(content), (content, fields))


def record_of(kind: type[Kind], owned: Object) -> Kind:
    return kind(as_unsigned(tuple_item(owned, 0)))


def address_of(buffer: Any) -> int:
    """The buffer must be writable."""
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
