"""The table of runtime calls, and the C types and error codes that they share."""

import ctypes
import enum
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

from nbgpu.errors import Quote
from nbgpu.faults import Dim

Address = Annotated[int, ctypes.c_uint64]
Handle = Annotated[int, ctypes.c_uint64]
Size = Annotated[int, ctypes.c_uint64]
Int = Annotated[int, ctypes.c_int]
Implementation = TypeVar("Implementation", bound=Callable[..., Any])


class Dim3(ctypes.Structure):
    _fields_ = (("x", ctypes.c_uint), ("y", ctypes.c_uint), ("z", ctypes.c_uint))

    @property
    def sizes(self) -> Dim:
        return self.x, self.y, self.z


class Status(enum.IntEnum):
    """The members of `cudaError_t` that we give, less their prefix."""

    InvalidValue = 1
    MemoryAllocation = 2
    InvalidPitchValue = 12
    InvalidSymbol = 13
    InvalidChannelDescriptor = 20
    InvalidMemcpyDirection = 21
    InvalidFilterSetting = 26
    InvalidNormSetting = 27
    InvalidDevice = 101
    InvalidResourceHandle = 400
    IllegalState = 401
    NotReady = 600
    LaunchOutOfResources = 701
    HostMemoryNotRegistered = 713
    CooperativeLaunchTooLarge = 720
    StreamCaptureUnsupported = 900
    InvalidClusterSize = 912


class CallFailed(Exception):
    """The call does nothing, and returns `status`. `problem` goes on from the call's name: "frees a host pointer"."""

    def __init__(self, status: Status, problem: str, *details: str | Quote, subject: str = "") -> None:
        """`subject` takes the place of the call's name."""
        self.status, self.problem, self.details, self.subject = status, problem, details, subject


class CallCorrupts(CallFailed):
    """CUDA would return no error, and damage or misread the host's memory."""

    def __init__(self, problem: str, *details: str | Quote) -> None:
        super().__init__(Status.InvalidValue, problem, *details)


class ApiFunction(NamedTuple):
    implementation: Callable[..., int | None]
    prototype: Any  # A `ctypes.CFUNCTYPE`.


FUNCTIONS: dict[str, ApiFunction] = {}


def api(*names: str) -> Callable[[Implementation], Implementation]:
    """Enters a function under its C names. It may leave out trailing parameters that it has no use for."""

    def enter_all(implementation: Implementation) -> Implementation:
        for name in names:
            enter(name, implementation, c_types_of(implementation))
        return implementation

    return enter_all


def enter(name: str, implementation: Callable[..., int | None], c_types: list[Any]) -> None:
    # Every result is an integer or a pointer, which both come back in one register.
    function = ApiFunction(implementation, ctypes.CFUNCTYPE(ctypes.c_uint64, *c_types))
    # `--default-stream per-thread` renames the calls.
    FUNCTIONS.update({name + suffix: function for suffix in ("", "_ptds", "_ptsz")})


def c_types_of(function: Callable[..., object]) -> list[Any]:
    """Returns those of its parameters after the runtime, up to any with a default."""
    _, *parameters = inspect.signature(function).parameters.values()
    return [_c_type(item.annotation) for item in parameters if item.default is item.empty]


def put(address: int, value: float, c_type: Any = ctypes.c_uint64) -> None:
    """Gives a result through a pointer."""
    if not address:
        raise CallFailed(Status.InvalidValue, "has a null pointer for its result", "Pass a variable's address, with &.")
    c_type.from_address(address).value = value


def _c_type(annotation: Any) -> Any:
    return getattr(annotation, "__metadata__", [annotation])[0]
