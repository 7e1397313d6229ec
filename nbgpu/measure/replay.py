"""Work that can be run again and again from the same data, and then leaves no trace in it."""

import contextlib
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from nbgpu.backend import DEFAULT_STREAM, Backend, Memory, Stream
from nbgpu.compiler.mangling import is_compilers_own
from nbgpu.dtypes import Array
from nbgpu.measure.arguments import array_of, leaves_of, map_leaves
from nbgpu.runtime.arguments.arena import uninterrupted
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.context import DeviceContext
from nbgpu.runtime.device_array import DeviceArray
from nbgpu.runtime.interop.stream_order import handle_of, merge_mappings, refuse_in_capture
from nbgpu.runtime.kernel import Kernel


class Replay:
    """Works in the original memory, so that addresses held elsewhere stay good, and puts its contents back."""

    def __init__(self, backend: Backend, written: Iterable[Memory], stream: Any) -> None:
        refuse_in_capture(backend, "measuring")
        self.backend, self.stream = backend, DEFAULT_STREAM if stream is None else handle_of(stream, backend)
        merge_mappings(backend)
        backend.synchronize()  # Other libraries may have work queued on their arrays.
        distinct = {(memory.position, memory.size_bytes): memory for memory in written if memory.size_bytes}
        self._saved = [(memory, backend.allocate(memory.size_bytes)) for memory in distinct.values()]
        for memory, saved in self._saved:
            backend.copy(saved, memory)
        backend.synchronize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.backend.synchronize()
        finally:
            uninterrupted(self.reset)
        self.backend.synchronize()

    def reset(self) -> None:
        for memory, saved in self._saved:
            self.backend.copy(memory, saved, self.stream)

    def check(self) -> None:
        """Makes the first run, with whatever checks there are."""
        self.run()

    def run(self) -> None:
        raise NotImplementedError


class KernelReplay(Replay):
    """A launch, prepared once. Its NumPy arguments go to the device once, and never come back."""

    def __init__(self, device: DeviceContext, kernel: Kernel, args: Sequence[Any], named: Mapping[str, Any]) -> None:
        backend = device.backend
        refuse_in_capture(backend, "measuring")
        self._launch = launch = kernel.prepare(backend, args, named, device.check, upload=backend.upload)
        launch.fill_copies(DEFAULT_STREAM)
        staged = [
            (slot, DeviceBuffer(backend, memory, array.shape, dtype))
            for (slot, array, dtype), memory in (launch.staging.memories if launch.staging else ())
        ]
        borrowed = [(slot, DeviceBuffer(backend, x.memory, x.shape, x.dtype)) for slot, x in launch.packing.buffers]
        self.outputs = [(slot, buffer) for slot, buffer in borrowed + staged if launch.packing.writes(slot)]
        self.build = launch.entry.build
        program = self.build.binary.program
        reachable = program.reachable(launch.entry.symbol)
        self._prints = "vprintf" in reachable
        self.variables = {
            symbol: launch.kernel.image.variable(symbol)
            for symbol in sorted(reachable & program.variables.keys())
            if program.variables[symbol].space in ("global", "const") and not is_compilers_own(symbol)
        }
        written = [buffer.memory for slot, buffer in borrowed + staged if launch.packing.may_write(slot)]
        written += [memory for symbol, memory in self.variables.items() if program.variables[symbol].space == "global"]
        super().__init__(backend, written, launch.options.get("stream"))

    def check(self, *, is_silent: bool = False) -> None:
        """Runs it with the device's checks, and waits for it."""
        with self._silenced() if is_silent else contextlib.nullcontext():
            self._launch.enqueue(self.stream, "always" if self._launch.check == "auto" else None)
            self.backend.synchronize()

    def run(self) -> None:
        with self._silenced():  # Its text was shown by `check`.
            self._launch.enqueue(self.stream, "never")

    def _silenced(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.redirect_stdout(io.StringIO()) if self._prints else contextlib.nullcontext()


class CallReplay(Replay):
    """A Python call. Nothing says which arrays it writes, so all that it is given, or `shares`, are put back."""

    def __init__(
        self,
        device: DeviceContext,
        function: Callable[..., object],
        args: Sequence[Any],
        named: Mapping[str, Any],
        shares: Sequence[Any],
        stream: Any,
    ) -> None:
        uploads: dict[int, DeviceBuffer] = {}

        def upload(value: Any) -> Any:
            if isinstance(value, np.ndarray) and id(value) not in uploads:
                uploads[id(value)] = device.to_device(value)
            return uploads.get(id(value), value)

        self._function, self.result = function, None
        self._args, self._named = map_leaves(upload, (list(args), named))
        arrays = list(map(array_of, leaves_of([self._args, self._named, list(shares)])))
        self._on_host = [
            (array, array.copy()) for array in arrays if isinstance(array, np.ndarray) and array.flags.writeable
        ]
        backend = device.backend
        own = [array.memory for array in arrays if isinstance(array, DeviceArray) and array.backend is backend]
        super().__init__(backend, own, stream)

    def __exit__(self, *_: object) -> None:
        for array, saved in self._on_host:
            array[...] = saved
        super().__exit__()

    def run(self) -> None:
        self.result = None  # Its memory is then free for the next one.
        self.result = self._function(*self._args, **self._named)  # type: ignore[assignment]


def read(backend: Backend, memory: Memory, stream: Stream = DEFAULT_STREAM) -> Array:
    content = np.empty(memory.size_bytes, np.uint8)
    backend.download(content, memory, stream)
    return content
