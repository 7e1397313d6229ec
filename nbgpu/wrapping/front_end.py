"""What `WrappedKernel` needs from each language."""

import abc
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from nbgpu.backend import Backend
from nbgpu.errors import ArgumentError
from nbgpu.runtime.arguments.packing import in_order
from nbgpu.runtime.kernel import Kernel
from nbgpu.wording import counted


class Translation(NamedTuple):
    """A launch of a Python function, as a launch of an ordinary kernel."""

    kernel: Kernel
    args: Sequence[Any]
    named: dict[str, Any]
    # For each of `args`, the parameter whose value it is, or "" for one that the compilation or a shape decides.
    # None if a like launch cannot reuse this translation.
    origins: Sequence[str] | None


class FrontEnd(abc.ABC):
    """Compiles one function for the arguments that it is given, and owns those compilations."""

    constants: Collection[str] = ()  # The parameters whose exact values the code depends on.
    passes_shapes = False  # Whether an array's shape goes with it.
    allows_empty_grid = False

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters
        self.function, self.name, self.names = function, function.__name__, list(parameters)
        self.defaults = {name: item.default for name, item in parameters.items() if item.default is not item.empty}

    @abc.abstractmethod
    def launch_options(self, subscript: Any) -> dict[str, Any]:
        """Reads the brackets of the language's own way to launch."""

    @abc.abstractmethod
    def integer_traits(self, value: int) -> object:
        """Returns all that the compiler may treat differently about an integer argument."""

    @abc.abstractmethod
    def translate(self, backend: Backend, args: Sequence[Any], named: Mapping[str, Any]) -> Translation: ...

    def complete(self, args: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        """Adds what the function's decorators decide for a launch."""
        return named

    def bind(self, args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """Returns a value for each parameter."""
        if len(args) > len(self.names):
            raise ArgumentError(f"{self.name} takes {counted(len(self.names), 'argument')}, but got {len(args)}")
        defaults = {name: self.defaults[name] for name in self.names[len(args) :] if name in self.defaults}
        return in_order(self.name, self.names, args, defaults | dict(named))
