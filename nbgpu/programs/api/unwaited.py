"""Catches host code that uses managed or pinned memory before it has waited for the work that uses it too.

The simulator knows which bytes those are. Their pages are protected until the program waits. A touch of one is a
signal, which the loader brings here.
"""

import ctypes
import mmap
import re
from collections.abc import Iterable

import numpy as np

from nbgpu.backend import HostRaces
from nbgpu.programs.api.addresses import AddressSpace, MemoryKind
from nbgpu.programs.loader import Loader
from nbgpu.sizes import round_up

SMALL_BYTES = 2 * mmap.PAGESIZE  # Such a buffer reaches the system by way of the C library's own.
MOST_PROTECTED = 32  # Ranges. Each costs two system calls in every call of the API.
# What hands a large buffer straight to the system, which would fail on a protected page and raise no signal.
DIRECT_IO = re.compile(r"_*[fp]?(read|write)(v|64|_\w+)*|_*(recv|send)\w*|_ZNS[io]\d(read|write)\w*")
OWN_PAGES = (MemoryKind.MANAGED, MemoryKind.PINNED)


class UnwaitedMemory:
    """Owns the protection of those pages."""

    def __init__(self, loader: Loader, addresses: AddressSpace, races: HostRaces, imports: Iterable[str]) -> None:
        self._has_direct_io = any(map(DIRECT_IO.fullmatch, imports))
        self._loader, self._addresses, self._races = loader, addresses, races
        self._protected: list[tuple[range, bool]] = []  # With whether reads are allowed.

    def protect(self) -> None:
        wanted = dict.fromkeys(
            (self._pages(used), not is_written) for used, is_written in self._races.unwaited_on_host()
        )
        self._protected = [item for item in wanted if item[0]][-MOST_PROTECTED:]
        for pages, may_read in sorted(self._protected, key=lambda item: not item[1]):
            self._loader.protect(pages, mmap.PROT_READ if may_read else 0)

    def release(self) -> None:
        """Opens the pages for a call of the API."""
        for pages, _ in self._protected:
            self._loader.protect(pages, mmap.PROT_READ | mmap.PROT_WRITE)

    def check(self, address: int) -> bool:
        """Host code has touched a protected page. Raises if that is a race, and returns whether the page is ours."""
        page = address - address % mmap.PAGESIZE
        readable = [may_read for pages, may_read in self._protected if page in pages]
        writes = bool(readable) and all(readable)  # Otherwise the signal does not tell.
        self._races.check_host(np.asarray((ctypes.c_uint8 * 1).from_address(address)), writes=writes)
        self._protected = []
        allocation = self._addresses.around(address)
        return allocation is not None and allocation.kind in OWN_PAGES

    def _pages(self, used: range) -> range:
        """Leaves out a page whose other part a system call may be given."""
        allocation = self._addresses.around(used.start)
        if not allocation or allocation.kind not in OWN_PAGES or allocation.name:  # A variable shares its pages.
            return range(0)
        if not self._has_direct_io or allocation.size_bytes <= SMALL_BYTES:
            return range(used.start - used.start % mmap.PAGESIZE, used.stop)
        end = used.stop if used.stop >= allocation.end else used.stop - used.stop % mmap.PAGESIZE
        return range(round_up(used.start, mmap.PAGESIZE), end)
