"""Memory: loads, stores, arrays and structs. An address is a `U64`."""

import ctypes
import functools
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, Generic, Self

import numpy as np

from nbgpu.dtypes import DType
from nbgpu.native.module import INVARIANT, compute, current_body, emit
from nbgpu.native.values import U8, U32, U64, Integer, Kind, Value, splat

ROW_LENGTH, HALF_ROW = 32, 16
BITS = f"<{ROW_LENGTH} x i1>"


@functools.cache
def _row_of(item: str, length: int = ROW_LENGTH) -> type[Value]:
    """Returns the type that has an item for each lane of a warp."""
    return type("Row", (Value,), {"llvm": f"<{length} x {item}>"})


def _picked(source: str, places: str) -> str:
    """Returns `source[places]`, for half rows of words."""
    words, result = _row_of("i32", HALF_ROW).llvm, "undef"
    for index in range(HALF_ROW):
        place = compute(f"extractelement {words} {places}, i32 {index}")
        item = compute(f"extractelement {words} {source}, i32 {place}")
        result = compute(f"insertelement {words} {result}, i32 {item}, i32 {index}")
    return result


def load(kind: type[Kind], address: U64, *, is_constant: bool = False) -> Kind:
    pointer = compute(f"inttoptr {address.typed} to {kind.llvm}*")
    return kind.named(compute(f"load {kind.llvm}, {kind.llvm}* {pointer}, align 1{f', {INVARIANT}' * is_constant}"))


def store(address: U64, value: Value) -> None:
    emit(f"store {value.typed}, {value.llvm}* {compute(f'inttoptr {address.typed} to {value.llvm}*')}, align 1")


def scratch(size_bytes: int) -> U64:
    """Returns the address of some bytes on the function's stack."""
    body = current_body()
    body.allocas.append(f"{(name := body.fresh('%a'))} = alloca [{size_bytes} x i8], align 64")
    return U64.named(compute(f"ptrtoint [{size_bytes} x i8]* {name} to i64"))


class Exclusive(Value):
    """A parameter that points to words which no other pointer reaches, so the compiler may keep them in registers."""

    llvm, bits, ctype = "i64*", 64, ctypes.c_uint64

    def __init__(self, source: Value | float) -> None:
        self.text = compute(f"inttoptr {U64(source).typed} to i64*")

    def read(self, index: int, kind: type[Kind]) -> Kind:
        return kind.named(compute(f"load {kind.llvm}, {kind.llvm}* {self._word(index, kind)}, align 8"))

    def write(self, index: int, value: Value) -> None:
        emit(f"store {value.typed}, {value.llvm}* {self._word(index, type(value))}, align 8")

    def _word(self, index: int, kind: type[Value]) -> str:
        word = compute(f"getelementptr inbounds i64, {self.typed}, i64 {index}")
        return word if kind.llvm == "i64" else compute(f"bitcast i64* {word} to {kind.llvm}*")


class RecordMember:
    """A part of a `Record`."""

    name: str
    offset: int

    def __init__(self, ctype: Any) -> None:
        self.ctype = ctype

    def _address(self, record: "Record") -> U64:
        return U64(record) + self.offset if self.offset else U64(record)


class Record(U64):
    """The address of a struct, whose members a subclass declares. `struct` and `dtype` are its layout for Python."""

    struct: ClassVar[Any]
    dtype: ClassVar[DType]
    stride: ClassVar[int]
    alignment: ClassVar[int] = 1  # The stride is a multiple of this too.
    known: Mapping[str, Any] = MappingProxyType({})

    def __init_subclass__(cls) -> None:
        members = {name: item for name, item in vars(cls).items() if isinstance(item, RecordMember)}
        assert members.keys().isdisjoint({*dir(Record), "struct", "dtype", "stride", "text"})
        fields = [(name, member.ctype) for name, member in members.items()]
        cls.struct = type(cls.__name__, (ctypes.Structure,), {"_fields_": fields})
        if padding := -ctypes.sizeof(cls.struct) % cls.alignment:
            cls.struct = type(
                cls.__name__, (ctypes.Structure,), {"_fields_": [*fields, ("padding", U8.ctype * padding)]}
            )
        cls.dtype, cls.stride = np.dtype(cls.struct), ctypes.sizeof(cls.struct)
        for name, member in members.items():
            member.name, member.offset = name, getattr(cls.struct, name).offset

    def knowing(self, **fields: Value) -> Self:
        """Returns the same record, with values at hand for some constant fields, so that they need not be loaded."""
        record = type(self).named(self.text)
        record.known = fields
        return record

    def after(self, count: Integer | int) -> Self:
        """Returns the record so many further on in an array."""
        return type(self)(U64(self) + U64(count) * self.stride)


class Items(Generic[Kind]):
    """An array of numbers, or of records."""

    def __init__(self, kind: type[Kind], address: U64) -> None:
        self._kind, self.address = kind, U64(address)

    def __getitem__(self, index: Integer | int) -> Kind:
        if issubclass(self._kind, Record):
            return self._kind(self.address).after(index)
        return load(self._kind, self._place(index))

    def __setitem__(self, index: Integer | int, value: Value | float) -> None:
        store(self._place(index), self._kind(value))

    def matching(self, value: Value | int) -> U32:
        """Returns a bit for each of the first 32 items that equals `value`."""
        return self._equal(load(self._row, self.address), value)

    def matching_step(self, others: Self, step: Value) -> U32:
        """Returns a bit for each of the first 32 items that is its counterpart plus `step`."""
        own, other = load(self._row, self.address), load(self._row, others.address)
        return self._equal(self._row.named(compute(f"sub {own.typed}, {other.text}")), step)

    def starting_at(self, index: Integer | int) -> "Items[Kind]":
        return Items(self._kind, self._place(index))

    def fill(self, value: Value | int, where: U32 | None = None) -> None:
        """Sets the first 32 items, or those of them that have a bit."""
        row = self._copies(value)
        if where is not None:
            chosen, old = compute(f"bitcast {where.typed} to {BITS}"), load(self._row, self.address)
            row = self._row.named(compute(f"select {BITS} {chosen}, {row.typed}, {old.typed}"))
        store(self.address, row)

    def raise_to(self, others: "Items[U32]") -> None:
        """Makes each of the first 32 items at least its counterpart."""
        own, other = load(self._row, self.address), load(self._row, others.address)
        is_greater = compute(f"icmp ugt {own.typed}, {other.text}")
        store(self.address, self._row.named(compute(f"select {BITS} {is_greater}, {own.typed}, {other.typed}")))

    def permute(self, source: "Items[U64]", places: "Items[U32]") -> None:
        """Sets each of the first 32 items to the low word of the source's item at its place, modulo 32.

        It goes by half rows, since LLVM finds the processor's own permutation only for what fits in a register.
        """
        starts, words, wide = (0, HALF_ROW), _row_of("i32", HALF_ROW), _row_of("i64", HALF_ROW)
        low, high = (compute(f"trunc {load(wide, source._place(start)).typed} to {words.llvm}") for start in starts)
        for start in starts:
            own = load(words, places._place(start))
            within, beyond = (compute(f"and {own.typed}, {splat('i32', str(bits), HALF_ROW)}") for bits in (15, 16))
            picked = ", ".join(f"{words.llvm} {_picked(half, within)}" for half in (low, high))
            is_low = compute(f"icmp eq {words.llvm} {beyond}, zeroinitializer")
            chosen = compute(f"select <{HALF_ROW} x i1> {is_low}, {picked}")
            store(self._place(start), wide.named(compute(f"zext {words.llvm} {chosen} to {wide.llvm}")))

    @property
    def _row(self) -> type[Value]:
        return _row_of(self._kind.llvm)

    def _copies(self, value: Value | int) -> Value:
        return self._row.named(splat(self._kind.llvm, self._kind(value).text, ROW_LENGTH))

    def _equal(self, row: Value, value: Value | int) -> U32:
        bits = compute(f"icmp eq {row.typed}, {self._copies(value).text}")
        return U32.named(compute(f"bitcast {BITS} {bits} to i32"))

    def _place(self, index: Integer | int) -> U64:
        return self.address + U64(index) * (self._kind.bits // 8)


class Field(RecordMember, Generic[Kind]):
    """A number, or a pointer to a record. A constant one is set by Python, or before any code that reads it runs."""

    def __init__(self, kind: type[Kind], *, is_constant: bool = False) -> None:
        super().__init__(kind.ctype)
        self.kind, self._is_constant = kind, is_constant

    def __get__(self, record: Record, owner: type) -> Kind:
        if self.name in record.known:
            return record.known[self.name]
        return load(self.kind, self._address(record), is_constant=self._is_constant)

    def __set__(self, record: Record, value: Value | float) -> None:
        store(self._address(record), self.kind(value))


class Inline(RecordMember, Generic[Kind]):
    """An array that lies in the record."""

    def __init__(self, kind: type[Kind], count: int) -> None:
        super().__init__((kind.struct if issubclass(kind, Record) else kind.ctype) * count)
        self._kind = kind

    def __get__(self, record: Record, owner: type) -> Items[Kind]:
        return Items(self._kind, self._address(record))


class Indirect(RecordMember, Generic[Kind]):
    """A pointer to an array."""

    def __init__(self, kind: type[Kind]) -> None:
        super().__init__(U64.ctype)
        self._kind = kind

    def __get__(self, record: Record, owner: type) -> Items[Kind]:
        return Items(self._kind, load(U64, self._address(record)))

    def __set__(self, record: Record, address: U64 | int) -> None:
        store(self._address(record), U64(address))


class Embedded(RecordMember, Generic[Kind]):
    """A record that lies in the record."""

    def __init__(self, kind: type[Kind]) -> None:
        assert issubclass(kind, Record)
        super().__init__(kind.struct)
        self._kind: type[Kind] = kind

    def __get__(self, record: Record, owner: type) -> Kind:
        return self._kind(self._address(record))
