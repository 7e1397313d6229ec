"""The host's part in the report of a kernel's fault."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from nbgpu.compiler.build import Entry
from nbgpu.errors import Deadlock, Error, KernelFault, LocatedError, Quote
from nbgpu.faults import BadAccess, Extent, Fault, Place, Site
from nbgpu.programs.api.addresses import ProgramAllocation, words_of
from nbgpu.programs.api.state import Runtime
from nbgpu.programs.host_lines import Calls
from nbgpu.programs.messages import FaultedLaunch
from nbgpu.runtime.launch.names import LaunchNames
from nbgpu.runtime.launch.packed import MOST_COPIED_BYTES, PackedLaunch

LIBRARY_SCOPES = re.compile(r"(?:(?<=^cub)|(?<=^thrust))::.*::")  # Such as `_V_300500_SM_900::detail`.
WAITS_FOR_HOST = "If it waits for the host, it needs a GPU: on the simulator, host code goes on only after a launch."


class ProgramNames(LaunchNames):
    """Adds the host's line to a kernel's report, and blames that line for a pointer that the kernel cannot use."""

    def __init__(
        self,
        entry: Entry,
        arguments: bytes,
        runtime: Runtime,
        calls: Calls,
        launch: Callable[[], PackedLaunch] | None = None,
    ) -> None:
        super().__init__(entry, arguments)
        self._packed, self._runtime, self._calls, self._launch = arguments, runtime, calls, launch
        self.kernel = LIBRARY_SCOPES.sub("::", entry.name)

    def error(self, fault: Fault) -> Error:
        error = super().error(fault)
        if isinstance(fault, BadAccess) and (stray := self._stray_pointer(fault)):
            return self._blame_host(*stray, error)
        quotes = self._runtime.lines.quotes(self._calls, "launched from ")
        caveat = [WAITS_FOR_HOST] * (isinstance(error, Deadlock) and self._has_host_memory())
        error.args = ("\n  ".join([str(error), *caveat, *(quote.text for quote in quotes)]),)
        if isinstance(error, LocatedError):
            error.quotes += tuple(quotes)
        if isinstance(error, KernelFault) and error.thread and self._launch:
            self._send_copy(error, self._launch())
        return error

    def line(self, site: Site) -> int | None:
        """A library's kernel has no line of the user's, so the launch's stands in."""
        return super().line(site) if self._is_users(site) else self._runtime.lines.line(self._calls)

    def quote(self, site: Site) -> list[str]:
        in_library = [f"{Path(file).name}, line {line}" for file, line in site.trace[:1]]
        return super().quote(site) if self._is_users(site) else in_library

    def _send_copy(self, fault: KernelFault, launch: PackedLaunch) -> None:
        """The fault's variables are worked out when they are asked for, and by then this process has ended."""
        if sum(region.size_bytes for region in launch.lay_out()[0].regions) <= MOST_COPIED_BYTES:
            self._runtime.send(FaultedLaunch(str(fault), launch.copy()))

    def _has_host_memory(self) -> bool:
        allocations = (self._runtime.addresses.around(word) for _, word in words_of(self._packed))
        return any(not item.is_device_only for item in allocations if item)

    def _is_users(self, site: Site) -> bool:
        return any(self._runtime.executable.project.source_of(file) for file, _ in site.trace)

    def _stray_pointer(self, fault: BadAccess) -> tuple[str, int] | None:
        """Returns the name and value of the argument that the access went through, if it is in no allocation."""
        place = fault.place
        if place.extent.space not in ("nowhere", "null") and place.extent.size_bytes:  # Freed memory is given no size.
            return None
        for offset, word in words_of(self._packed):
            is_meant = offset in place.roots or not place.roots
            if word and is_meant and not self._runtime.addresses.around(word):
                start = Place(Extent("global", word, 1), 0, 1, 1, frozenset([offset]))
                if name := self.array(start, fault.site).name:
                    return name, word
        return None

    def _blame_host(self, name: str, address: int, error: Error) -> Error:
        runtime = self._runtime
        used = [quote._replace(text=f"used at {quote.text}") for quote in getattr(error, "quotes", ())[:1]]
        details: Sequence[str | Quote]
        if isinstance(variable := runtime.handles.get(address), ProgramAllocation):
            what, details = f"the host's address of `{variable.name}`", ["Get the device's with cudaGetSymbolAddress."]
        elif not runtime.host_arrays.around(address) and (freed := runtime.addresses.freed_around(address)):
            what, details = "freed memory", runtime.history(freed)
        else:
            what, details = "a host pointer", ["A kernel needs memory from cudaMalloc: pass that pointer, with no &."]
        return runtime.lines.fault(f"{self.kernel} is given {what} for `{name}`", self._calls, *used, *details)
