"""Tells guarded kernels where the memory around an address of unknown origin ends.

A table on the device has our own buffers. About anything else a thread asks the host, which asks the driver.
"""

import threading
import time

import numpy as np
from cuda.bindings import driver as api

from nbgpu.backend import DEFAULT_STREAM
from nbgpu.compiler.assembler import Binary, assemble
from nbgpu.cuda.gpu import LEGACY_STREAM, Gpu
from nbgpu.cuda.memory import Allocator, GpuMemory
from nbgpu.cuda.modules import LoadedModule
from nbgpu.dtypes import Array
from nbgpu.faults import Extent
from nbgpu.guarding.library import MOST_KNOWN
from nbgpu.host import start_thread
from nbgpu.ptx.guards.layout import INVALID, TAG_SHIFT, Host

PAGE_BYTES = 2 << 20
NEAR_BYTES = 1 << 20
SHORTEST_NAP_SECONDS, LONGEST_NAP_SECONDS = 0.0001, 0.01
FIND_HEAP = """.version 7.0
.target sm_75
.address_size 64
.extern .func (.param .b64 block) malloc(.param .b64 size);
.extern .func free(.param .b64 block);
.visible .global .align 8 .u64 found;
.visible .entry find_heap() {
  .reg .b64 %address; .param .b64 argument, result;
  st.param.b64 [argument], 16; call (result), malloc, (argument); ld.param.b64 %address, [result];
  st.global.u64 [found], %address;
  st.param.b64 [argument], %address; call free, (argument);
}"""


class Lookups:
    def __init__(self, gpu: Gpu, allocator: Allocator, words: Array) -> None:
        """`words` are the host memory that kernels reach."""
        self._gpu, self._allocator, self._words = gpu, allocator, words
        self._lock, self._answered, self._version = threading.Lock(), 0, object()
        self._table: GpuMemory | None = None
        self._heap = range(0)
        self.may_use_malloc = False
        self.question_count = 0

    def start(self, table: GpuMemory) -> None:
        """A launch that does not wait, or is in another library's graph, needs a thread to answer it."""
        self._table, self._gpu.while_waiting = table, self.answer
        start_thread(self._answer_for_ever, "lookups", daemon=True)

    def refresh(self) -> None:
        """Brings the table up to date. If that cannot be done now, threads ask about what it lacks."""
        gpu = self._gpu
        if not self._table or gpu.is_capturing(DEFAULT_STREAM):
            return
        if self.may_use_malloc and not self._heap:  # Finding it takes a launch, which cannot wait until a thread asks.
            self._heap = self._find_heap()
        gpu.collect()
        if (version := self._allocator.version()) != self._version:
            ranges = self._allocator.ranges()[: MOST_KNOWN - 1]
            table = np.array([(len(ranges) + 1, 0), (0, 0), *ranges], np.uint64)
            gpu.call(api.cuMemcpyHtoDAsync, self._table.address, table, table.nbytes, LEGACY_STREAM)
            self._version = version

    def answer(self) -> bool:
        """Returns whether there was a question."""
        with self._lock:
            if (asked := int(self._words[Host.ASKED])) == self._answered:
                return False
            address = asked % (1 << TAG_SHIFT)
            with self._gpu.current():
                start, size_bytes = self._range_around(address)
            self._words[Host.START], self._words[Host.SIZE] = asked - address + start, asked - address + size_bytes
            self._answered, self.question_count = asked, self.question_count + 1
            return True

    def extent_around(self, address: int) -> Extent:
        """Returns the memory that a bad address was probably meant to be in."""
        if foreign := self._allocator.foreign_range(address):
            return Extent("global", foreign.start, len(foreign))
        own = self._allocator.ranges()
        distances = [(max(start - address, address - start - size + 1, 0), start, size) for start, size in own]
        distance, start, size_bytes = min(distances, default=(NEAR_BYTES, 0, 0))
        return Extent("global", start, size_bytes) if distance < NEAR_BYTES else Extent("nowhere")

    def _answer_for_ever(self) -> None:
        nap = LONGEST_NAP_SECONDS
        while True:
            time.sleep(nap := SHORTEST_NAP_SECONDS if self.answer() else min(1.05 * nap, LONGEST_NAP_SECONDS))

    def _range_around(self, address: int) -> tuple[int, int]:
        """Returns the start and size of a valid range; or of an invalid one, marked so."""
        if foreign := self._allocator.foreign_range(address):
            return foreign.start, len(foreign)
        own, page = self._allocator.ranges(), address - address % PAGE_BYTES
        below = max(((start, start + size) for start, size in own if start <= address), default=(0, 0))
        if address < below[1]:
            return below[0], below[1] - below[0]
        start, end = max(page, below[1]), min([page + PAGE_BYTES, *(start for start, _ in own if start > address)])
        if address in self._heap and end - start == PAGE_BYTES:
            return page, PAGE_BYTES
        return (address, INVALID | 1) if self._allocator.foreign_range(page) else (start, INVALID | end - start)

    def _find_heap(self) -> range:
        """The driver does not tell where `malloc` gets its memory, so this is a generous guess from one block."""
        gpu = self._gpu
        module = LoadedModule(gpu, Binary.of(assemble(FIND_HEAP, gpu.info.target())))
        gpu.call(api.cuLaunchKernel, module.function("find_heap"), *[1] * 6, 0, gpu.side_stream, 0, 0)
        address = int(gpu.read(module.variable("found").address, 8).view(np.uint64)[0])
        size_bytes = gpu.call(api.cuCtxGetLimit, api.CUlimit.CU_LIMIT_MALLOC_HEAP_SIZE)
        return range(address - 2 * size_bytes, address + 2 * size_bytes)
