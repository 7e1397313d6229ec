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
            unmatched=functools.partial(self._launch_fully, True),
            declined=functools.partial(self._launch_fully, False),
            failed=lambda error: functools.partial(self._raise, [error]),
        )
        self.launch = self._matcher.launch

    def _launch_fully(self, remembers: bool, /, *args: Any, **named: Any) -> None:
        try:
            kernel = self._choose(args, named)
            self._symbols.add(kernel.entry.symbol)
            launch = PreparedLaunch(kernel, args, named, self._check)
            run_with_sample(launch)
            if remembers and not launch.route.is_captured:
                with contextlib.suppress(LookupError, Mismatch):  # Such calls always come here.
                    self._matcher.add(repeat_of(launch, args, named, self._conditions))
        except STOPS as error:
            self._note(error, args, named)
            raise

    def _raise(self, errors: list[BaseException], /, *args: Any, **named: Any) -> None:
        """Takes a repeat's error out of the list. Otherwise its traceback would hold it, and the arrays, in a cycle."""
        try:
            raise errors.pop()
        except STOPS as error:
            self._note(error, args, named)
            raise

    def _note(self, error: BaseException, args: Sequence[Any], named: dict[str, Any]) -> None:
        if (
            isinstance(error, KernelFault)
            and error.origin
            and error.origin.symbol in self._symbols
            and not error.reopen
        ):
            self._on_fault(error, list(args), {name: value for name, value in named.items() if name != "stream"})
        trim_traceback(error)
