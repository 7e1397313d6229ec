"""What a caller may change about the simulated launches that it makes."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

STILL_RUNNING = "is still running after"  # In the report of a launch that has reached its limit.


class LaunchSettings(NamedTuple):
    step_limit: int | None = None  # A launch is a `Deadlock` once its warps have run so many instructions.
    waivers: bool = True  # Whether `ok` comments count.
    # A whole program repeats launches to time them, so one that has run before on the same memory is skipped. And it
    # ends by C's `exit`, which would destroy LLVM under a build on another thread, so a launch waits for its builds.
    is_in_program: bool = False


SETTINGS = contextvars.ContextVar("settings", default=LaunchSettings())  # noqa: B039  (It is immutable.)


@contextlib.contextmanager
def launch_settings(
    *, step_limit: int | None = None, waivers: bool = True, is_in_program: bool = False
) -> Iterator[None]:
    token = SETTINGS.set(LaunchSettings(step_limit, waivers, is_in_program))
    try:
        yield
    finally:
        SETTINGS.reset(token)
