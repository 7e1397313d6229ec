"""Writes LLVM IR from Python, and turns it into machine code. It knows nothing of GPUs.

A `Value` stands for a number that native code will compute, and Python's operators on it emit the IR that does so.
`when`, `loop` and `count` emit control flow. A `Record` is a struct, which Python reads through ctypes or NumPy.

    @function
    def total(numbers: U64, length: U32) -> U32:
        result = Variable(U32(0))
        for index in count(length):
            result.value += Items(U32, numbers)[index]
        return result.value

The body runs once, when an `IrModule` first needs it, and leaves a loop in the module's text. `jit.build` compiles the
module, or finds it in the cache on disk. Called on [1, 2, 3], the machine code returns 6. With `builtins` and
`cpython`, a function takes Python's own objects, and is called as quickly as one of Python's.
"""

from nbgpu.native import c_library, cpython  # The JIT must find all C functions declared when it starts.
from nbgpu.native.control import Variable, count, loop, otherwise, ret, set_bits, when
from nbgpu.native.functions import Function, function, inline, rare
from nbgpu.native.records import Embedded, Field, Indirect, Inline, Items, Record, load, store
from nbgpu.native.values import (
    F32,
    F64,
    S8,
    S16,
    S32,
    S64,
    U8,
    U16,
    U32,
    U64,
    U128,
    Bool,
    Float,
    Integer,
    Value,
    integer_type,
    maximum,
    minimum,
    select,
)

__all__ = [
    "F32",
    "F64",
    "S8",
    "S16",
    "S32",
    "S64",
    "U8",
    "U16",
    "U32",
    "U64",
    "U128",
    "Bool",
    "Embedded",
    "Field",
    "Float",
    "Function",
    "Indirect",
    "Inline",
    "Integer",
    "Items",
    "Record",
    "Value",
    "Variable",
    "c_library",
    "count",
    "cpython",
    "function",
    "inline",
    "integer_type",
    "load",
    "loop",
    "maximum",
    "minimum",
    "otherwise",
    "rare",
    "ret",
    "select",
    "set_bits",
    "store",
    "when",
]  # fmt: skip
