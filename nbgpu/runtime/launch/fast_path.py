"""A kernel's launch function: the general path for a call that is new, and a `Repeat` for each that is like it."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbgpu.errors import STOPS, KernelFault, trim_traceback
from nbgpu.runtime.launch.first_launch import run_with_sample
from nbgpu.runtime.launch.matcher import Matcher
from nbgpu.runtime.launch.prepare import LoadedKernel, PreparedLaunch
from nbgpu.runtime.launch.repeats import Conditions, repeat_of
from nbgpu.runtime.scalars import Mismatch

Choose = Callable[[Sequence[Any], Mapping[str, Any]], LoadedKernel]
OnFault = Callable[[KernelFault, list[Any], dict[str, Any]], None]


class FastPath:
    """Owns one kernel's launch function, on one device."""

    def __init__(self, choose: Choose, conditions: Conditions | None, check: str, on_fault: OnFault) -> None:
        """`choose` picks the overload or the instance for a call. Another call gets the same one if its arguments pass
        the `conditions` of this one's. `on_fault` takes a launch's own fault, and the arguments of the call."""
        self._choose, self._conditions, self._check, self._on_fault = choose, conditions, check, on_fault
        self._symbols: set[str] = set()
        self._matcher = Matcher(
            unmatched=functools.partial(self._reporting, functools.partial(self._prepare, remembers=True)),
            declined=functools.partial(self._reporting, functools.partial(self._prepare, remembers=False)),
            failed=lambda error: functools.partial(self._reporting, functools.partial(_raise, [error])),
        )
        self.launch = self._matcher.launch

    def _prepare(self, args: Sequence[Any], named: dict[str, Any], *, remembers: bool) -> None:
        kernel = self._choose(args, named)
        self._symbols.add(kernel.entry.symbol)
        launch = PreparedLaunch(kernel, args, named, self._check)
        run_with_sample(launch)
        if remembers and not launch.route.is_captured:
            with contextlib.suppress(LookupError, Mismatch):  # Such calls always take the general path.
                self._matcher.add(repeat_of(launch, args, named, self._conditions))

    def _reporting(self, action: Callable[..., None], /, *args: Any, **named: Any) -> None:
        try:
            action(args, named)
        except STOPS as error:
            is_own = isinstance(error, KernelFault) and error.origin and error.origin.symbol in self._symbols
            if isinstance(error, KernelFault) and is_own and not error.reopen:
                named.pop("stream", None)
                self._on_fault(error, list(args), named)
            trim_traceback(error)
            raise


def _raise(errors: list[BaseException], *_: object) -> None:
    """The list lets go of the error. Otherwise its traceback would keep it, and the call's arrays, in a cycle."""
    raise errors.pop()
