"""The errors that users see."""

import contextlib
import functools
import numbers
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

PLUMBING = {"nbgpu", "IPython", "decorator"}


class Error(Exception):
    """The base class of every nbgpu error."""

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows in place of a traceback: the message, and the user's own lines that led to it."""
        lines = [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]
        callers = list(traceback.walk_tb(self.__traceback__))
        for frame, line in reversed(callers):
            if frame.f_globals.get("__name__", "").partition(".")[0] in PLUMBING:
                continue
            code = frame.f_code
            text = traceback.FrameSummary(code.co_filename, line, code.co_name).line
            if not text or text.startswith("get_ipython()"):
                continue
            in_notebook = frame.f_globals.get("__name__") == "__main__"
            place = f"line {line}" if in_notebook else f"{Path(code.co_filename).name}, line {line}"
            inside = "" if code.co_name.startswith("<") else f" in {code.co_name}"
            lines.append(f"Called from {place}{inside}:   {text}")
        return lines


class Quote(NamedTuple):
    """A line that a message quotes, and the source that it is from."""

    text: str  # As the message has it.
    label: str
    code: str
    line: int


class LocatedError(Error):
    """An error with a `line`: the 1-based line of the user's own source, or None where no line is to blame."""

    quotes: tuple[Quote, ...] = ()

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class CompileError(LocatedError):
    """The source does not compile."""


class ArgumentError(Error):
    """A value does not fit the parameter that it was given for."""


class LaunchError(Error):
    """The device cannot run this launch."""


class DeviceError(Error):
    """The device, its driver or the CUDA installation failed."""


class Unsupported(LocatedError):
    """The kernel uses something that the simulator does not model."""


class FaultOrigin(NamedTuple):
    """What the debugger needs to find a fault again."""

    symbol: str  # Of the kernel.
    ends_thread: bool
    touched: tuple[str, int] | None  # An array's name, and the offset of a byte in it.
    rival: tuple[tuple[int, int, int], int | None] | None  # In a race within a block: the other thread, and its line.


class KernelFault(LocatedError):
    """A running kernel did something wrong. `thread` and `block` are the indices of the first thread that it names."""

    thread: tuple[int, int, int] | None = None
    block: tuple[int, int, int] | None = None
    origin: FaultOrigin | None = None  # None if it is raised by a later call than its launch.
    reopen: "Callable[[KernelFault], Any] | None" = None  # Returns a trace of the launch, if its arguments are at hand.

    @functools.cached_property
    def locals(self) -> dict[str, Any]:
        """That thread's variables at the faulting line, as far as a replay on the simulator can tell them."""
        with contextlib.suppress(Error):  # Such as a kernel that the simulator cannot run.
            if trace := self.reopen and self.reopen(self):
                return trace.locals_at(self)
        return {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {name: value for name, value in vars(self).items() if name != "reopen"}


class OutOfBounds(KernelFault):
    """A thread touched memory outside its array."""


class Misaligned(KernelFault):
    """A thread used an address that is not a multiple of the access's size."""


class DataRace(KernelFault):
    """Two threads touched the same memory, one of them writing, with nothing to order them."""


class UninitializedRead(KernelFault):
    """A value that nothing wrote decided what the kernel did."""


class BadSync(KernelFault):
    """Threads disagree about a barrier or a warp mask."""


class Deadlock(KernelFault):
    """No thread can ever make progress."""


class DeviceAssert(KernelFault):
    """An `assert` failed, or a thread trapped."""


class HostFault(KernelFault):
    """The host code of a whole program did something wrong."""


class CompileWarning(UserWarning):
    """The compiler accepted the source, but has doubts about it."""


class KernelWarning(UserWarning):
    """A bug that does not stop the launch. It has a fault's full report, and its `line`."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


STOPS = (Error, Warning, KeyboardInterrupt)  # The ways in which a call ends early through no bug of ours.


def require_count(name: str, value: object, least: int = 0) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number from {least} up, but got {value!r}")


def trim_traceback(error: BaseException) -> None:
    """Takes our frames out, for a bare `raise` to follow. A notebook saves its last error, and they hold memory."""
    error.__traceback__ = error.__context__ = None


def entry_point(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keeps our frames out of the traceback of an error that the user's input caused."""

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except STOPS as error:
            trim_traceback(error)
            raise

    return wrapper


@functools.lru_cache(maxsize=1024)
def is_own_module(name: str) -> bool:
    """Says whether a report should look past this module's frames. NumPy may call us on a user's behalf."""
    return name.startswith(("nbgpu.", "numpy."))


def users_depth() -> int:
    """Returns how many frames above the caller's the user's own code is."""
    depth, frame = 0, sys._getframe(1)
    while is_own_module(frame.f_globals.get("__name__", "")) and frame.f_back:
        depth, frame = depth + 1, frame.f_back
    return depth


def warn(warning: Warning) -> None:
    """Blames the user's call, however deep in the package this one is."""
    warner()(warning)


def warner() -> Callable[[Warning], None]:
    """Returns a function that blames the user's current call, even later and from another thread."""
    frame = sys._getframe(users_depth())
    scope = frame.f_globals
    place = frame.f_code.co_filename, frame.f_lineno, scope.get("__name__", "<string>")
    registry = scope.setdefault("__warningregistry__", {})
    return lambda warning: warnings.warn_explicit(warning, type(warning), *place, registry)
