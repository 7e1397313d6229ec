"""Everything that the runtime API remembers about one program."""

import itertools
import os
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn, Protocol, TypeVar

from nbgpu.backend import DEFAULT_STREAM, Backend, Event, Memory, Queue, Step, Stream
from nbgpu.errors import Error, KernelWarning, Quote, Unsupported
from nbgpu.programs import messages
from nbgpu.programs.api.addresses import AddressSpace, ProgramAllocation
from nbgpu.programs.api.table import FUNCTIONS, CallCorrupts, CallFailed, Status
from nbgpu.programs.api.unwaited import UnwaitedMemory
from nbgpu.programs.host_arrays import HostArrays
from nbgpu.programs.host_lines import Calls, HostCaller, HostLines
from nbgpu.programs.loader import Loader
from nbgpu.ptx.tensor_maps import Tiling


class Handled(Protocol):
    """What a program knows only by its handle."""

    noun: ClassVar[str]  # For reports.


Item = TypeVar("Item", bound=Handled)
LAST_DEFAULT_STREAM = 2  # Null, cudaStreamLegacy and cudaStreamPerThread all stand for the back end's default stream.
ERROR_READERS = {"cudaGetLastError", "cudaPeekAtLastError"}
EARLY_ACCESS = "an access"  # In place of a call's name, when host code touches a protected page.
CHEVRON_LAUNCH = "__cudaLaunchKernel"


@dataclass(eq=False)
class Graph:
    """A node is an index into its lists, and is the same in its copies."""

    noun: ClassVar[str] = "a graph"
    steps: list[Step] = field(default_factory=list)
    dependencies: list[frozenset[int]] = field(default_factory=list)  # The nodes that each waits for.
    is_open: bool = False  # Whether streams are being captured into it.
    last_launch: Event | None = None
    handles: dict[int, int] = field(default_factory=dict)  # Of the nodes that the program has been given.

    def add(self, step: Step, dependencies: frozenset[int]) -> int:
        self.steps.append(step)
        self.dependencies.append(dependencies)
        return len(self.steps) - 1

    def copy(self) -> "Graph":
        return Graph(list(self.steps), list(self.dependencies))


@dataclass(eq=False)
class ProgramStream:
    noun: ClassVar[str] = "a stream"
    queue: Queue | None = None  # None for the default stream.
    flags: int = 0
    priority: int = 0
    capture: Graph | None = None  # Where its work goes instead of running.
    captured: frozenset[int] = frozenset()  # The steps there that its next one depends on.

    @property
    def handle(self) -> Stream:
        return self.queue.handle if self.queue else DEFAULT_STREAM

    def submit(self, step: Step) -> None:
        if self.capture:
            self.captured = frozenset([self.capture.add(step, self.captured)])
        else:
            step(self.handle)


def in_turn(steps: list[Step]) -> Step:
    def run(stream: Stream) -> None:
        for step in steps:
            step(stream)

    return run


class LastError(threading.local):
    status = 0


class Runtime:
    """Owns the program's allocations and handles, and runs its calls one at a time."""

    def __init__(self, job: messages.ProgramJob, backend: Backend, loader: Loader) -> None:
        self.executable, self.check, self.backend, self.loader = job.executable, job.check, backend, loader
        self.lines, self.host_arrays = HostLines(job.executable), HostArrays(loader, job.executable.library)
        self.addresses = AddressSpace(loader)
        self.unwaited: UnwaitedMemory | None = None
        if races := backend.host_races:
            self.unwaited = UnwaitedMemory(loader, self.addresses, races, job.executable.imports)
            races.find_caller = lambda: HostCaller(self.lines, self.calls())
        self.default_stream = ProgramStream()
        self.last_error = LastError()
        self.handles: dict[int, Any] = {}  # Also the kernels and variables, by the address of their host stand-ins.
        self.settings: dict[object, int] = {}  # What the program has set, for it to get back.
        self.unregistered_modules = iter(job.executable.modules)
        self.tensor_maps: dict[bytes, Tiling] = {}  # By their encoding.
        self.textures: dict[int, object] = {}  # By their handles, which are the back end's own.
        self.surfaces: dict[int, Step] = {}  # For each, what makes the textures over its array see a kernel's writes.
        self.graph_memory: dict[int, Memory] = {}  # By address, whether it is now allocated or not.
        self.has_launched = False
        self._numbers = itertools.count(0x100, 0x10)
        self._reported: set[tuple[int, ...]] = set()
        self._lock = threading.RLock()

    def bind(self, name: str) -> int:
        """Makes a call of the API reach its function. Returns the address that C calls."""
        implementation, prototype = FUNCTIONS[name]
        callback = prototype(self.entry_point(name, implementation))
        if name.startswith(CHEVRON_LAUNCH):
            callback = self.loader.with_repeats(callback, self.backend.attention)
        return self.loader.bind(name, callback)

    def entry_point(self, name: str, implementation: Callable[..., int | None]) -> Callable[..., int]:
        """Returns what C calls. No exception may leave it."""
        name = name.removesuffix("_ptds").removesuffix("_ptsz")
        unwaited = self.unwaited

        def call(*arguments: Any) -> int:
            with self._lock:
                try:
                    if unwaited:
                        unwaited.release()
                    try:
                        return implementation(self, *arguments) or 0
                    except CallFailed as failure:
                        return self._report(name, failure)
                    finally:
                        if unwaited and name != EARLY_ACCESS:  # That access must now go ahead.
                            unwaited.protect()
                except BaseException as error:
                    self.abort(error)

        return call

    def notice_access(self, address: int) -> bool:
        """Host code has touched a protected page. Returns whether the page is one of `unwaited`'s."""
        return self.unwaited is not None and self.unwaited.check(address)

    def abort(self, error: BaseException) -> NoReturn:
        """Ends the program, for its parent to raise the error."""
        self.loader.flush_output()
        self.send(error if isinstance(error, Error) else RuntimeError("".join(traceback.format_exception(error))))
        os._exit(1)

    def send(self, message: messages.Message) -> None:
        messages.send(self.executable.folder, message)

    def calls(self) -> Calls:
        """Returns the host calls that led to the current call of the API."""
        return self.loader.stack().calls

    def history(self, allocation: ProgramAllocation) -> list[Quote]:
        """Quotes the lines that allocated and freed it."""
        events = {"allocated at ": allocation.allocated_at, "freed at ": allocation.freed_at}
        return [quote for lead, calls in events.items() for quote in self.lines.quotes(calls, lead)[:1]]

    def new_handle(self, item: object) -> int:
        self.handles[handle := next(self._numbers)] = item
        return handle

    def find(self, handle: int, kind: type[Item]) -> Item:
        item = self.handles.get(handle)
        if not isinstance(item, kind):
            problem = f"is given {kind.noun} that was never created, or has been destroyed"
            raise CallFailed(Status.InvalidResourceHandle, problem)
        return item

    def destroy(self, handle: int, kind: type[Handled]) -> None:
        self.find(handle, kind)
        del self.handles[handle]

    def stream(self, handle: int) -> ProgramStream:
        return self.default_stream if handle <= LAST_DEFAULT_STREAM else self.find(handle, ProgramStream)

    def unsupported(self, what: str) -> Unsupported:
        fault = self.lines.fault(f"the program asks for {what}, which nbgpu's runtime lacks", self.calls())
        return Unsupported(str(fault), fault.line)

    def warn(self, headline: str, *details: str | Quote) -> None:
        if calls := self._unreported_calls():
            fault = self.lines.fault(headline, calls, *details)
            self.send(KernelWarning(str(fault), fault.line))

    def _unreported_calls(self) -> Calls | None:
        """A call in a loop is reported once."""
        calls = tuple(self.calls())
        is_new = calls not in self._reported
        self._reported.add(calls)
        return calls if is_new else None

    def _report(self, name: str, failure: CallFailed) -> int:
        if (calls := self._unreported_calls()) is not None:
            headline, details = f"{failure.subject or name} {failure.problem}", failure.details
            if isinstance(failure, CallCorrupts):
                raise self.lines.fault(headline, calls, *details)
            lines = self.lines.of(calls)
            is_dropped = name == CHEVRON_LAUNCH or (bool(lines) and lines[0].drops_result_of(name))
            fault = self.lines.fault(
                headline, calls, *details, f"CUDA's code for it is cudaError{failure.status.name}."
            )
            self.send(messages.FailedCall(fault, is_read=not is_dropped))
            if is_dropped and not ERROR_READERS & self.executable.imports:  # Then nothing will ever read it.
                self.abort(fault)
        self.last_error.status = failure.status
        return failure.status
