"""Typed values, whose operators emit IR. No operator has an undefined case, except as its comment says."""

import ctypes
import operator
import struct
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

from nbgpu.native.module import compute, current_body

Kind = TypeVar("Kind", bound="Value")

# Folding constants here makes a third less IR for LLVM to read.
FOLDED = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "and": operator.and_, "or": operator.or_}
WITH_ZERO_AS_IDENTITY = ("add", "sub", "or", "shl", "lshr", "ashr")


class Value:
    """A number in native code. Calling a type converts to it, as a cast in C does."""

    llvm: ClassVar[str]
    bits: ClassVar[int]
    ctype: ClassVar[Any]
    text: str  # Its name in the IR, or a constant.

    def __init__(self, source: "Value | float") -> None:
        raise NotImplementedError

    @classmethod
    def named(cls, text: str) -> Self:
        value = object.__new__(cls)
        value.text = text
        return value

    @property
    def typed(self) -> str:
        return f"{self.llvm} {self.text}"

    def view(self, kind: type[Kind]) -> Kind:
        """Returns the same bits as another type."""
        return kind.named(self.text if kind.llvm == self.llvm else compute(f"bitcast {self.typed} to {kind.llvm}"))

    def intrinsic(self, name: str, *others: "Value") -> Self:
        """Calls one of LLVM's own functions, which returns this value's type."""
        symbol = f"@llvm.{name}.{self.llvm if self.llvm[0] == 'i' else f'f{self.bits}'}"
        operands: list[Value] = [self, *others]
        types = ", ".join(value.llvm for value in operands)
        current_body().module.definitions[symbol] = f"declare {self.llvm} {symbol}({types})"
        return self.named(compute(f"call {self.llvm} {symbol}({', '.join(item.typed for item in operands)})"))

    def _operand(self, other: "Value | float") -> str:
        if isinstance(other, Value) and other.bits > self.bits:
            raise TypeError(f"{type(other).__name__} does not fit {type(self).__name__}")
        return type(self)(other).text

    def _binary(self, operation: str, other: "Value | float") -> Self:
        return self.named(compute(f"{operation} {self.typed}, {self._operand(other)}"))

    def _compare(self, test: str, other: "Value | float") -> "Bool":
        return Bool.named(compute(f"{test} {self.typed}, {self._operand(other)}"))

    def __bool__(self) -> bool:
        raise TypeError("a native value is not known in Python: use `when` or `select`")


def _operator(operation: str, signed_operation: str = "") -> Callable[[Kind, Any], Kind]:
    return lambda self, other: self._binary(
        signed_operation if signed_operation and _is_signed(self) else operation, other
    )


def _reflected(operation: str) -> Callable[[Kind, Any], Kind]:
    return lambda self, other: type(self)(other)._binary(operation, self)


def _comparison(test: str, signed_test: str = "") -> Callable[[Any, Any], "Bool"]:
    return lambda self, other: self._compare(signed_test if signed_test and _is_signed(self) else test, other)


def _is_signed(value: Value) -> bool:
    return isinstance(value, Integer) and value.is_signed


class Integer(Value):
    """Arithmetic wraps. The right operand is converted to the left one's type."""

    is_signed: ClassVar[bool] = False

    def __init__(self, source: Value | float) -> None:
        """A float must be in range."""
        if not isinstance(source, Value):
            self.text = str(int(source) % (1 << self.bits))
        elif source.llvm == self.llvm:
            self.text = source.text
        elif isinstance(source, Integer) and source.constant is not None:
            self.text = str(source.constant % (1 << self.bits))
        elif isinstance(source, Float):
            self.text = compute(f"fpto{'s' if self.is_signed else 'u'}i {source.typed} to {self.llvm}")
        else:
            cast = "trunc" if source.bits > self.bits else "sext" if _is_signed(source) else "zext"
            self.text = compute(f"{cast} {source.typed} to {self.llvm}")

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __radd__, __rsub__, __rmul__ = _reflected("add"), _reflected("sub"), _reflected("mul")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    # These round toward zero. The divisor must not be zero, and the quotient must fit.
    __floordiv__, __mod__ = _operator("udiv", "sdiv"), _operator("urem", "srem")
    __eq__, __ne__ = _comparison("icmp eq"), _comparison("icmp ne")  # type: ignore[assignment]
    __lt__, __le__ = _comparison("icmp ult", "icmp slt"), _comparison("icmp ule", "icmp sle")
    __gt__, __ge__ = _comparison("icmp ugt", "icmp sgt"), _comparison("icmp uge", "icmp sge")

    def __lshift__(self, amount: "Integer | int") -> Self:
        """The amount counts modulo the width."""
        return self._binary("shl", self._amount(amount))

    def __rshift__(self, amount: "Integer | int") -> Self:
        return self._binary("ashr" if self.is_signed else "lshr", self._amount(amount))

    def __invert__(self) -> Self:
        return self._binary("xor", -1)

    def __neg__(self) -> Self:
        return type(self)(0)._binary("sub", self)

    def has(self, mask: "Integer | int") -> "Bool":
        """Says whether any of these bits is set."""
        return self & mask != 0

    def population(self) -> Self:
        return self.intrinsic("ctpop")

    def leading_zeros(self) -> Self:
        return self.intrinsic("ctlz", Bool(False))

    def trailing_zeros(self) -> Self:
        return self.intrinsic("cttz", Bool(False))

    @property
    def constant(self) -> int | None:
        """Its value, if that is known as the IR is written."""
        if not self.text.isdigit():
            return None
        return int(self.text) - (int(self.text) >> self.bits - 1 << self.bits) * self.is_signed

    def _binary(self, operation: str, other: Value | float) -> Self:
        second = self.named(self._operand(other))
        if second.constant is not None and self.constant is not None and operation in FOLDED:
            return type(self)(FOLDED[operation](self.constant, second.constant))
        if second.constant == 0 and operation in WITH_ZERO_AS_IDENTITY:
            return self.named(self.text)
        return super()._binary(operation, second)

    def _compare(self, test: str, other: Value | float) -> "Bool":
        second = self.named(self._operand(other))
        if second.constant is None or self.constant is None:
            return super()._compare(test, second)
        return Bool(getattr(operator, test[-2:])(self.constant, second.constant))

    def _amount(self, amount: "Integer | int") -> "Integer | int":
        return amount % self.bits if isinstance(amount, int) else type(self)(amount) & self.bits - 1


class Bool(Integer):
    llvm, bits, ctype = "i1", 1, ctypes.c_bool


class U8(Integer):
    llvm, bits, ctype = "i8", 8, ctypes.c_uint8


class U16(Integer):
    llvm, bits, ctype = "i16", 16, ctypes.c_uint16


class U32(Integer):
    llvm, bits, ctype = "i32", 32, ctypes.c_uint32


class U64(Integer):
    llvm, bits, ctype = "i64", 64, ctypes.c_uint64


class U128(Integer):
    llvm, bits = "i128", 128


class S8(U8):
    is_signed, ctype = True, ctypes.c_int8  # type: ignore[assignment]


class S16(U16):
    is_signed, ctype = True, ctypes.c_int16  # type: ignore[assignment]


class S32(U32):
    is_signed, ctype = True, ctypes.c_int32  # type: ignore[assignment]


class S64(U64):
    is_signed, ctype = True, ctypes.c_int64  # type: ignore[assignment]


class S128(U128):
    is_signed = True


_INTEGERS = {(kind.bits, kind.is_signed): kind for kind in (Bool, U8, U16, U32, U64, U128, S8, S16, S32, S64, S128)}


def integer_type(bits: int, is_signed: bool = False) -> type[Integer]:
    return _INTEGERS[bits, is_signed]


class Float(Value):
    """Rounds to nearest, as IEEE 754 says, with no fast-math. Every comparison but `!=` is false for NaN."""

    def __init__(self, source: Value | float) -> None:
        if not isinstance(source, Value):
            self.text = "0x" + struct.pack(">d", self.ctype(source).value).hex()
        elif source.llvm == self.llvm:
            self.text = source.text
        elif isinstance(source, Float):
            self.text = compute(f"{'fptrunc' if source.bits > self.bits else 'fpext'} {source.typed} to {self.llvm}")
        else:
            self.text = compute(f"{'s' if _is_signed(source) else 'u'}itofp {source.typed} to {self.llvm}")

    __add__, __sub__, __mul__ = _operator("fadd"), _operator("fsub"), _operator("fmul")
    __truediv__, __rtruediv__ = _operator("fdiv"), _reflected("fdiv")
    __eq__, __ne__ = _comparison("fcmp oeq"), _comparison("fcmp une")  # type: ignore[assignment]
    __lt__, __le__ = _comparison("fcmp olt"), _comparison("fcmp ole")
    __gt__, __ge__ = _comparison("fcmp ogt"), _comparison("fcmp oge")

    def __neg__(self) -> Self:
        return self.named(compute(f"fneg {self.typed}"))

    def __abs__(self) -> Self:
        return self.intrinsic("fabs")

    def is_nan(self) -> Bool:
        return self._compare("fcmp uno", self)

    def is_negative(self) -> Bool:
        """By its sign bit, so -0 is."""
        return self.view(integer_type(self.bits, is_signed=True)) < 0


class F32(Float):
    llvm, bits, ctype = "float", 32, ctypes.c_float


class F64(Float):
    llvm, bits, ctype = "double", 64, ctypes.c_double


class F64x8(Float):
    """Eight side by side. Calling the type copies one number into all."""

    llvm, bits = "<8 x double>", 512

    def __init__(self, source: Value | float) -> None:
        self.text = source.text if isinstance(source, F64x8) else splat(F64.llvm, F64(source).text, 8)


def splat(kind: str, text: str, length: int) -> str:
    vector = f"<{length} x {kind}>"
    first = compute(f"insertelement {vector} undef, {kind} {text}, i32 0")
    return compute(f"shufflevector {vector} {first}, {vector} undef, <{length} x i32> zeroinitializer")


def select(condition: Bool, first: Any, second: Any) -> Any:
    """Both are computed. One may be a Python number, and takes the other's type."""
    kind = type(first) if isinstance(first, Value) else type(second)
    if condition.constant is not None:
        return kind(first if condition.constant else second)
    return kind.named(compute(f"select {condition.typed}, {kind(first).typed}, {kind(second).typed}"))


def minimum(first: Any, second: Any) -> Any:
    return select(first < second, first, second)


def maximum(first: Any, second: Any) -> Any:
    return select(first > second, first, second)


def nonzero_bytes(value: U64) -> U8:
    """Returns a bit for each byte."""
    as_bytes = compute(f"bitcast {value.typed} to <8 x i8>")
    return U8.named(compute(f"bitcast <8 x i1> {compute(f'icmp ne <8 x i8> {as_bytes}, zeroinitializer')} to i8"))


def bits_to_bytes(value: U8) -> U64:
    """Returns a byte of ones for each bit that is set."""
    as_bits = compute(f"bitcast {value.typed} to <8 x i1>")
    return U64.named(compute(f"bitcast <8 x i8> {compute(f'sext <8 x i1> {as_bits} to <8 x i8>')} to i64"))
