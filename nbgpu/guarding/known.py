"""Makes the launches whose copy has been chosen for good, with no Python between the call and the driver."""

import array
from collections.abc import Callable

from nbgpu.native import U64, Field, Items, Record, Variable, count, cpython, function, load, ret, store, when
from nbgpu.native.builtins import builtin
from nbgpu.native.cpython import Object

MOST_KEYS = 1 << 14
ANY_KEY = b""  # Stands for the keys that are not known.
# Makes the launch that a plan's record holds. A status other than zero means that nothing ran.
Start = Callable[[], int]


class KnownLaunches:
    """For each key of one plan's launches, what starts them."""

    def __init__(self, record: bytearray, mask: bytes, attention: memoryview) -> None:
        """A key is the bits of the record that are set in `mask`, which is of whole words."""
        self._record, self._mask, self._attention = record, bytearray(mask), attention
        self._bits = int.from_bytes(mask, "little")
        self._new_keys_left = array.array("Q", [0])
        self._starts: dict[bytes, Start] = {}

    def key(self) -> bytes:
        """Returns that of the launch which the record holds."""
        return (int.from_bytes(self._record, "little") & self._bits).to_bytes(len(self._mask), "little")

    def __contains__(self, key: bytes) -> bool:
        return key in self._starts

    def add(self, key: bytes, start: Start) -> None:
        if len(self._starts) >= MOST_KEYS:
            self._starts.clear()
        self._starts[key] = start

    def add_for_new_keys(self, start: Start, count: int) -> None:
        """Lets `start` make the next so many launches whose keys are not known."""
        self._starts[ANY_KEY], self._new_keys_left[0] = start, count

    def launcher(self, launch: Callable[[], None]) -> Callable[[], object]:
        """`launch` serves a key that is not known, a start that fails, and any launch while attention is set."""
        table = cpython.own(
            _Table,
            record=cpython.address_of(self._record),
            mask=cpython.address_of(self._mask),
            key_bytes=len(self._mask),
            attention=cpython.address_of(self._attention),
            new_keys_left=cpython.address_of(self._new_keys_left),
            any_key=ANY_KEY,
            starts=self._starts,
            launch=launch,
        )
        return builtin(_launch, table._replace(kept=(table.kept, self)))


class _Table(Record):
    record = Field(U64)
    mask = Field(U64)
    key_bytes = Field(U64)
    attention = Field(U64)
    new_keys_left = Field(U64)
    any_key = Field(Object)
    starts = Field(Object)
    launch = Field(Object)


@function
def _launch(owned: Object, arguments: U64, argument_count: U64, keywords: Object) -> Object:
    table = cpython.record_of(_Table, owned)
    with when(load(U64, table.attention) == 0):
        key = cpython.new_bytes(0, table.key_bytes)
        with when(~key.exists):
            ret(key)
        words = Items(U64, cpython.bytes_address(key))
        for index in count(table.key_bytes // 8):
            words[index] = Items(U64, table.record)[index] & Items(U64, table.mask)[index]
        found, left = Variable(cpython.dict_item(table.starts, key)), load(U64, table.new_keys_left)
        cpython.decref(key)
        with when(~found.value.exists & (left != 0)):
            store(table.new_keys_left, left - 1)
            found.value = cpython.dict_item(table.starts, table.any_key)
        start = found.value
        with when(start.exists):
            cpython.incref(start)
            status = cpython.call_bare(start)
            cpython.decref(start)
            with when(~status.exists):
                ret(status)
            with when(cpython.truth(status) == 0):
                ret(status)
            cpython.decref(status)
    return cpython.call_bare(table.launch)
