"""The wording of a deadlock at mbarriers."""

from dataclasses import dataclass
from typing import NamedTuple

from nbgpu import errors
from nbgpu.faults import Fault, Names, Place, Site, Thread, element
from nbgpu.simulator.reports import Party, SyncFault
from nbgpu.wording import plural

CURE = (
    "Check each count, that every arrival and commit is made, and each parity. "
    "On a new mbarrier, a wait for parity 0 blocks until the first phase ends, and one for parity 1 passes at once."
)


class EndlessWait(NamedTuple):
    """A thread's wait at an mbarrier, with how far the phase has come."""

    thread: Thread
    site: Site
    barrier: Place
    parity: int
    arrivals: int
    expected: int
    sent_bytes: int  # By copies that are waiting for the arrivals.

    @property
    def has_begun(self) -> bool:
        return bool(self.arrivals or self.sent_bytes)

    def party(self, names: Names) -> Party:
        array = names.array(self.barrier, self.site)
        name = element(self.barrier, array, whole=False) if array.name else "an mbarrier"
        progress = f"has had {self.arrivals} of its {self.expected} {plural(self.expected, 'arrival')}"
        progress += f", and {self.sent_bytes} bytes from copies" if self.sent_bytes else ""
        return self.thread, f"waits for parity {self.parity} of {name}, which {progress}, at", self.site


@dataclass(eq=False)
class MbarrierDeadlock(Fault):
    """Threads wait for phases that will never complete."""

    waits: list[EndlessWait]
    others: list[Party]
    cure: str = CURE

    @property
    def culprit(self) -> Thread:
        return self.waits[0].thread

    def explain(self, names: Names) -> errors.Error:
        parties = [*(wait.party(names) for wait in self.waits), *self.others]
        return SyncFault(errors.Deadlock, "can never finish", parties, self.cure).explain(names)
