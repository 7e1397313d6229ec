"""The Python side of loader.cpp and launches.cpp, whose structs these repeat."""

import ctypes
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from nbgpu.backend import BoundCall

Word = ctypes.c_uint64
MOST_FRAMES = 32


class Range(ctypes.Structure):
    _fields_ = (("start", Word), ("size_bytes", Word))


class HostFrame(ctypes.Structure):
    _fields_ = (("offset", Word), ("top", Word))


class Stack(ctypes.Structure):
    _fields_ = (("depth", Word), ("frames", HostFrame * MOST_FRAMES))

    @property
    def calls(self) -> list[int]:
        return [frame.offset for frame in self.frames[: self.depth]]


class Crash(ctypes.Structure):
    _fields_ = (
        *((name, Word) for name in ("signal", "address", "is_device_memory", "stack_used_bytes")),
        ("stack", Stack),
    )


class ParameterSpan(ctypes.Structure):
    _fields_ = (("offset", Word), ("size_bytes", Word))


class Loader:
    """Owns the loader library, and the callbacks that the program's calls arrive at."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._library.nbgpu_heap_block.restype = self._library.nbgpu_program.restype = Range
        self._library.nbgpu_with_repeats.restype = ctypes.c_void_p
        self._callbacks: list[Any] = []

    def bind(self, name: str, callback: Any) -> int:
        """Returns the callback's address."""
        self._callbacks.append(callback)
        slot = Word.in_dll(self._library, f"nbgpu_{name}")
        slot.value = ctypes.cast(callback, ctypes.c_void_p).value or 0
        return slot.value

    def with_repeats(self, launch: Any, attention: Sequence[int]) -> int:
        """Returns a function that makes the repeats that are allowed, and leaves other launches to the callback."""
        self._callbacks += [launch, words := np.asarray(attention, np.uint64)]
        return self._library.nbgpu_with_repeats(launch, Word(words.ctypes.data))

    def allow_repeats(
        self, parameters: ctypes.Array[ParameterSpan], mask: bytes, record: bytearray, call: BoundCall
    ) -> None:
        """Lets `call` make this thread's later launches that match its latest in the `mask` bits of their arguments."""
        content = (ctypes.c_char * len(record)).from_buffer(record)
        sized = (item for array in (parameters, mask, content) for item in (array, Word(len(array))))
        self._library.nbgpu_allow_repeats(*sized, *map(Word, call.args))

    def forget_repeats(self) -> None:
        self._library.nbgpu_forget_repeats()

    def run(
        self,
        program: Path,
        arguments: Sequence[str],
        crash_file: int,
        finish: Callable[[], object],
        lifts_protection: Callable[[int], object],
    ) -> NoReturn:
        """Runs `main`, and ends the process as it would. A crash writes a `Crash` to the file.

        `lifts_protection` gets the address of an access to a protected page, and says whether it may now go ahead.
        """
        words = (ctypes.c_char_p * (len(arguments) + 1))(*map(os.fsencode, arguments))
        callbacks = ctypes.CFUNCTYPE(None)(finish), ctypes.CFUNCTYPE(ctypes.c_bool, Word)(lifts_protection)
        self._library.nbgpu_run(os.fsencode(program), len(arguments), words, crash_file, *callbacks)
        raise AssertionError("nbgpu_run does not return")

    def stack(self) -> Stack:
        """Returns the program's frames in the calling thread."""
        stack = Stack()
        self._library.nbgpu_stack(ctypes.byref(stack))
        return stack

    def program(self) -> Range:
        """Returns where the program's code and its global variables lie."""
        return self._library.nbgpu_program()

    def heap_block(self, address: int) -> Range:
        """Returns the block of the program's own `malloc` or `new` that holds an address, or an empty range."""
        return self._library.nbgpu_heap_block(Word(address))

    def add_device_memory(self, start: int, size_bytes: int) -> None:
        self._library.nbgpu_add_device_memory(Word(start), Word(size_bytes))

    def remove_device_memory(self, start: int) -> None:
        self._library.nbgpu_remove_device_memory(Word(start))

    def protect(self, pages: range, allowed: int) -> None:
        self._library.mprotect(Word(pages.start), Word(len(pages)), allowed)

    def flush_output(self) -> None:
        self._library.fflush(None)
