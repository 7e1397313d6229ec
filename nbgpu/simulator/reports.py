"""The forms of the faults that only the simulator can find."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from nbgpu import errors
from nbgpu.dtypes import Array
from nbgpu.faults import Fault, Names, Site, Thread, ThreadFault

Party = tuple[Thread, str, Site | None]  # Who does what, and where.


def party_lines(names: Names, parties: Iterable[Party]) -> Iterator[str]:
    for thread, doing, site in parties:
        yield f"{thread} {doing}"
        yield from (f"  {text}" for text in (names.quote(site) if site else ()))


class Conflict(Fault):
    """A race. It would explain an uninitialized value, so is reported in place of one."""


@dataclass(eq=False)
class LaneFault(Exception):
    """A helper raises it to end the threads in `mask`. The rest of the group runs the instruction again."""

    mask: Array
    make: Callable[[Site, Thread], ThreadFault]  # For the first of them.

    @staticmethod
    def plain(mask: Array, kind: type[errors.LocatedError], headline: str, cure: str) -> "LaneFault":
        return LaneFault(mask, functools.partial(PlainFault, kind=kind, headline=headline, cure=cure))


@dataclass(eq=False, kw_only=True)
class PlainFault(ThreadFault):
    """One thread's fault, whose wording is fixed when it is made."""

    kind: type[errors.LocatedError]
    headline: str
    cure: str

    def explain(self, names: Names) -> errors.Error:
        return self.report(self.kind, names, self.headline, self.cure)


@dataclass(eq=False)
class SyncFault(Fault):
    """Threads in different places that wait for each other, or disagree."""

    kind: type[errors.LocatedError]
    headline: str
    parties: list[Party]
    cure: str

    @property
    def culprit(self) -> Thread | None:
        return self.parties[0][0] if self.parties else None

    def explain(self, names: Names) -> errors.Error:
        lines = [f"{names.kernel} {self.headline}", *party_lines(names, self.parties)]
        first_site = self.parties[0][2] if self.parties else None
        return self.kind("\n  ".join([*lines, self.cure]), names.line(first_site) if first_site else None)


class Hazard(SyncFault, Conflict):
    """A race on something other than memory that has an address."""
