"""One compiled kernel on one device."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from nbgpu.backend import Backend, Image
from nbgpu.compiler.build import Entry
from nbgpu.runtime.mirrors import Mirror, mirror_buffers
from nbgpu.runtime.names import LaunchNames
from nbgpu.runtime.packing import LAUNCH_KEYWORDS, Packing
from nbgpu.runtime.shape import launch_shape
from nbgpu.runtime.shortcut import FastPath
from nbgpu.runtime.staging import Staging


class LoadedKernel:
    def __init__(
        self, entry: Entry, backend: Backend, image: Image, variables: Sequence[Mirror], borrows: bool
    ) -> None:
        """`variables` are those that `image` holds only a copy of. If it `borrows`, it takes any device's buffers."""
        self.entry, self._backend, self._variables, self._borrows = entry, backend, variables, borrows
        self._launcher = image.launcher(entry.symbol, functools.partial(LaunchNames, entry))
        self._fast_path = FastPath(entry, self._launch)
        self.launch = self._fast_path.launch

    def _launch(
        self, args: Sequence[Any], named: Mapping[str, Any], grid_dim: Any, block_dim: Any, shared_mem_bytes: Any
    ) -> None:
        entry, backend = self.entry, self._backend
        options = {name: value for name, value in named.items() if name in LAUNCH_KEYWORDS}
        by_name = {name: value for name, value in named.items() if name not in options}
        packing = Packing(entry, None if self._borrows else backend, args, by_name)
        shape = launch_shape(entry, backend.info, grid_dim, block_dim, shared_mem_bytes, **options)
        staging = Staging(entry, backend, packing) if packing.host_arguments else None
        mirrors = [*self._variables, *(mirror_buffers(backend, packing) if self._borrows else ())]
        for mirror in mirrors:
            mirror.fill()
        self._launcher.launch(shape, packing.bytes)
        for mirror in mirrors:
            mirror.write_back()
        if staging:
            staging.finish()
        key = None if named or mirrors else self._fast_path.key(args, grid_dim, block_dim, shared_mem_bytes)
        if key and (shortcut := self._launcher.shortcut(shape, packing.bytes)):
            self._fast_path.remember(key, packing.bytes, shortcut)
