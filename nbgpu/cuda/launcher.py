"""A program on a GPU, and the plans that launch its kernels."""

import functools
import re
import struct
import threading
from collections.abc import Callable, Mapping, Sequence

from cuda.bindings import driver as api

from nbgpu.backend import BoundCall, LaunchShape, Memory, NamesFor, Plan, RecordLayout, Stream
from nbgpu.compiler.assembler import Binary
from nbgpu.compiler.mangling import function_name
from nbgpu.cuda.gpu import LEGACY_STREAM, NOT_READY, Gpu
from nbgpu.cuda.modules import ATTRIBUTES_BYTES, GpuFunction, LoadedModule, load_rewritten
from nbgpu.cuda.monitor import Monitor
from nbgpu.cuda.queues import GpuEvent
from nbgpu.errors import CompileError, LaunchError
from nbgpu.guarding.copies import GuardedCopy, assemble_like, survey_of
from nbgpu.guarding.known import KnownLaunches, Start
from nbgpu.guarding.library import with_our_printf
from nbgpu.guarding.log import LaunchLog
from nbgpu.guarding.policy import GuardedPlan, LaunchHistory, Loaded
from nbgpu.ptx.guards.layout import FUNCTIONS, STACK_ROOM
from nbgpu.ptx.guards.survey import GuardSurvey
from nbgpu.ptx.program import parse

STACK_BYTES = 2048  # Guards make frames larger, so recursion gets twice the driver's default.
STACK_MARGIN_BYTES = 128


class GpuImage:
    def __init__(self, gpu: Gpu, monitor: Monitor, binary: Binary, variables: Mapping[str, Memory]) -> None:
        self.gpu, self.monitor, self.binary = gpu, monitor, binary
        monitor.lookups.may_use_malloc |= "malloc" in binary.program.prototypes
        text = with_our_printf(binary.program)
        if names := binary.program.address_taken:  # The driver does not tell where they are, and guards must know.
            text += f"\n.visible .global .align 8 .u64 {FUNCTIONS}[{len(names)}] = {{{', '.join(names)}}};\n"
        if text == binary.program.text and not variables.keys() & binary.program.variables.keys():
            self.module = LoadedModule(gpu, binary)
            return
        program = parse(text)
        with gpu.current():
            borrowed = {**variables, **monitor.variables_of(program)}
        self.module, _ = load_rewritten(
            gpu, program, borrowed, functools.partial(assemble_like, binary, binary.resources, gpu.info)
        )

    def variable(self, symbol: str) -> Memory:
        return self.module.variable(symbol)

    def launcher(self, symbol: str, names_for: NamesFor) -> "GpuLauncher":
        return GpuLauncher(self, symbol, names_for)


class GpuLauncher:
    def __init__(self, image: GpuImage, symbol: str, names_for: NamesFor) -> None:
        self._image, self._symbol, self._names_for = image, symbol, names_for
        self._plain = GpuFunction(image.module, symbol)
        self._histories: dict[tuple[int, ...], LaunchHistory] = {}
        self._lock = threading.Lock()

    def plan(self, bounded: Sequence[int], shape: LaunchShape, check: str) -> Plan:
        image, key = self._image, tuple(bounded)
        if check == "never":
            return PlainPlan(image, self._symbol, self._plain, key, shape)
        with self._lock:
            if key not in self._histories:
                survey = survey_of(image.binary, self._symbol, key, self._names_for)
                self._histories[key] = LaunchHistory(
                    survey, functools.partial(_load_copy, image, survey, self._names_for)
                )
        return GpuPlan(image, self._histories[key], self._plain, shape, check)


def _load_copy(image: GpuImage, survey: GuardSurvey, names_for: NamesFor, is_repeat: bool) -> Loaded:
    gpu, symbol = image.gpu, survey.kernel.name
    copy = GuardedCopy(survey, is_repeat)
    with gpu.current():
        borrowed = {name: image.variable(name) for name in copy.layout.borrowed}
        try:
            variables = {**borrowed, **image.monitor.variables_of(copy.program)}
            module, report = load_rewritten(
                gpu, copy.program, variables, functools.partial(assemble_like, image.binary, [symbol], gpu.info)
            )
        except CompileError as error:
            raise LaunchError(
                f"{function_name(symbol)}: its guarded copy does not assemble: {str(error).splitlines()[0]}\n"
                '  Launch it with check="never", and use `simulate` to check it.'
            ) from None
        if survey.is_recursive:
            frame_bytes = max(map(int, re.findall(r"(\d+) bytes stack frame", report)), default=0)
            gpu.write(module.variable(STACK_ROOM).address, struct.pack("<q", _stack_room(gpu, frame_bytes)))
    addresses = {name: memory.address for name, memory in borrowed.items()}
    log = LaunchLog(list(copy.layout.sites), RecordLayout(survey.kernel, survey.bounded), addresses, names_for)
    module.companions.append(log)
    return Loaded(GpuFunction(module, symbol), log, image.monitor.reports.register(log), copy.prints, copy.looks_up)


def _stack_room(gpu: Gpu, frame_bytes: int) -> int:
    limit, needed = api.CUlimit.CU_LIMIT_STACK_SIZE, STACK_BYTES + 2 * frame_bytes
    if gpu.call(api.cuCtxGetLimit, limit) < needed:
        gpu.call(api.cuCtxSetLimit, limit, needed)
    return gpu.call(api.cuCtxGetLimit, limit) - 3 * frame_bytes - STACK_MARGIN_BYTES


class PlainPlan(Plan):
    """For `check="never"`."""

    def __init__(
        self, image: GpuImage, symbol: str, plain: GpuFunction, bounded: Sequence[int], shape: LaunchShape
    ) -> None:
        super().__init__(image.binary.program.functions[symbol], bounded, shape, ATTRIBUTES_BYTES)
        self._gpu, self._monitor, self._function = image.gpu, image.monitor, plain
        self._prints = "vprintf" in image.binary.program.reachable(symbol)
        self._call = plain.bind(self, shape)
        mask = bytes(self.shape_offset).ljust(self.end_offset, b"\xff")
        self._known = KnownLaunches(self.record, mask, image.monitor.attention)
        image.gpu.note_unchecked(function_name(symbol))

    def launch(self) -> None:
        monitor = self._monitor
        if monitor.attention[0]:
            monitor.report(self.stream[0], has_waited=False)
        if not self._prints:
            self._start()
        elif self._gpu.is_capturing(self.stream[0]):
            self._start()
            monitor.printing_captures += 1
        else:
            with monitor.output_lock(prints=True), self._gpu.current():
                self._start()
                self._gpu.wait(self.stream[0])
                monitor.report(self.stream[0])

    def _start(self) -> None:
        if self._call():
            self._function.retry(self._call, self.read(self.record)[0])

    def bound_call(self) -> BoundCall | None:
        return None if self._prints else self._call

    def relauncher(self) -> Callable[[], object]:
        return self.launch if self._prints else self._known.launcher(self._launch_and_add)

    def _launch_and_add(self) -> None:
        self.launch()
        if (key := self._known.key()) not in self._known:
            self._known.add(key, self._function.repeater(self, self._call))


class GpuPlan(GuardedPlan):
    def __init__(
        self, image: GpuImage, history: LaunchHistory, plain: GpuFunction, shape: LaunchShape, check: str
    ) -> None:
        super().__init__(history, image.monitor.reports, image.monitor.attention, shape, check, ATTRIBUTES_BYTES)
        self._gpu, self._monitor, self._plain = image.gpu, image.monitor, plain
        self._question_count = -1  # The host's, when a launch last ran without asking any.

    def _repeater(self, function: GpuFunction | None) -> Start:
        return (function or self._plain).repeater(self, self._calls[function])

    def _bind(self, function: GpuFunction | None) -> BoundCall:
        if function is None:
            self._gpu.note_unchecked(function_name(self._history.survey.kernel.name))
        return (function or self._plain).bind(self, self.settings)

    def _retry(self, function: GpuFunction | None) -> None:
        (function or self._plain).retry(self._calls[function], self.read(self.record)[0])

    def _run(self, copy: Loaded, stream: Stream) -> None:
        gpu, monitor = self._gpu, self._monitor
        question_count = monitor.lookups.question_count
        with monitor.output_lock(copy.prints), gpu.current():
            try:
                self._start(copy.function)
            except KeyboardInterrupt:  # It came while the driver was still launching.
                monitor.stop(lambda: api.cuStreamQuery(stream or LEGACY_STREAM)[0] != NOT_READY)
                raise
            gpu.wait(stream)
        if question_count == monitor.lookups.question_count:
            self._question_count = question_count

    def _note_captured(self, copy: Loaded) -> None:
        self._monitor.has_graphs = True
        self._monitor.printing_captures += copy.prints

    def _report(self, stream: Stream, has_waited: bool) -> None:
        self._monitor.report(stream, has_waited)

    def _mark(self, stream: Stream) -> GpuEvent:
        self._event.record(stream)
        return self._event

    @functools.cached_property
    def _event(self) -> GpuEvent:
        return GpuEvent(self._gpu, self._monitor)

    def _is_capturing(self, stream: Stream) -> bool:
        return self._gpu.is_capturing(stream)

    def _prepare_lookups(self) -> bool:
        with self._gpu.current():
            self._monitor.lookups.refresh()
        return self._question_count != self._monitor.lookups.question_count
