"""One compiled kernel on one device."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from nbgpu.backend import Backend, Image, Memory
from nbgpu.compiler.build import Entry
from nbgpu.faults import Fault
from nbgpu.runtime.names import LaunchNames
from nbgpu.runtime.packing import Packing
from nbgpu.runtime.shape import launch_shape
from nbgpu.runtime.shortcut import FastPath
from nbgpu.runtime.staging import Staging


class Twin(NamedTuple):
    """A module variable that this kernel's image holds only a copy of."""

    original: Memory
    copy: Memory
    is_constant: bool


class LoadedKernel:
    def __init__(self, entry: Entry, backend: Backend, image: Image, twins: Sequence[Twin]) -> None:
        self.entry, self._backend, self._twins = entry, backend, twins
        self._launcher = image.launcher(entry.symbol)
        self._fast_path = FastPath(entry, self._launch, self._explain)
        self.launch = self._fast_path.launch

    def _launch(
        self, args: Sequence[Any], named: Mapping[str, Any], grid_dim: Any, block_dim: Any, shared_mem_bytes: Any
    ) -> None:
        entry, backend = self.entry, self._backend
        packing = Packing(entry, backend, args, named)
        shape = launch_shape(entry, backend.info, grid_dim, block_dim, shared_mem_bytes)
        staging = Staging(entry, backend, packing) if packing.host_arguments else None
        for twin in self._twins:
            backend.copy(twin.copy, twin.original)
        try:
            self._launcher.launch(shape, packing.bytes)
        except Fault as fault:
            self._explain(fault, packing.bytes)
        for twin in self._twins:
            if not twin.is_constant:
                backend.copy(twin.original, twin.copy)
        if staging:
            staging.finish()
        key = None if named or self._twins else self._fast_path.key(args, grid_dim, block_dim, shared_mem_bytes)
        if key and (shortcut := self._launcher.shortcut(shape, packing.bytes)):
            self._fast_path.remember(key, packing.bytes, shortcut)

    def _explain(self, fault: Fault, arguments: bytearray) -> NoReturn:
        error = fault.explain(LaunchNames(self.entry, arguments))
        fault.__traceback__ = None  # A notebook keeps its last error, which must not keep the launch's memory.
        raise error from None
