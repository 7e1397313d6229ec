"""Gives a library's type the members that its users know, as a debugger's pretty-printers do."""

import collections
import functools

from nbgpu.compiler.cpp_types import ArrayView, CppType, FixedArray, Struct
from nbgpu.compiler.views import plain_fields

RESERVED = "__"  # The start of a name that belongs to a library.


@functools.lru_cache(maxsize=1024)
def readable(kind: CppType) -> CppType:
    """A wrapper such as `cuda::std::array` becomes what it wraps. Members that share a name are numbered."""
    if isinstance(kind, FixedArray):
        return FixedArray(kind.name, readable(kind.element), kind.shape)
    if isinstance(kind, ArrayView):
        return Struct(kind.name, kind.size_bytes, plain_fields(kind.pointer, kind.extents, kind.layout, kind.index))
    if not isinstance(kind, Struct):
        return kind
    fields = [item._replace(type=readable(item.type)) for item in kind.fields]
    if len(fields) == 1 and fields[0].name.startswith(RESERVED) and fields[0].type.size_bytes == kind.size_bytes:
        return fields[0].type
    names = [item.name.strip("_") if item.name.startswith(RESERVED) else item.name for item in fields]
    counts = collections.Counter(names)
    names = [f"{name}{names[:at].count(name)}" if counts[name] > 1 else name for at, name in enumerate(names)]
    return Struct(kind.name, kind.size_bytes, [item._replace(name=name) for item, name in zip(fields, names)])
