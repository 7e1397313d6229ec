"""Searches a launch for the writes to one element, or for its first NaN or infinity."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.errors import ArgumentError
from nbgpu.faults import Dim
from nbgpu.measure.debugging.arrays import Element
from nbgpu.measure.debugging.instrumentation.tracer import Enough, Observer, Special, TraceEvent, Watch
from nbgpu.measure.debugging.replay import TracedLaunch
from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.state.access import Space
from nbgpu.wording import counted

MOST_WRITES = 1 << 21
SHOWN = 6  # At each end of a long list.


@dataclass(frozen=True, slots=True)
class FloatOrigin:
    """Where a NaN or an infinity was made."""

    block: Dim
    thread: Dim
    line: int | None
    text: str = field(repr=False)  # The line, as a fault would quote it.
    special: Special = field(repr=False)

    @property
    def action(self) -> str:
        return "made a NaN" if self.special is Special.NAN else "made an infinity"

    def __repr__(self) -> str:
        return f"thread {self.thread} of block {self.block} {self.action}\n  {self.text}"


@dataclass(frozen=True, slots=True)
class Write:
    block: Dim
    thread: Dim
    line: int | None
    value: Any  # The element's, just afterwards.
    label: str = field(repr=False, compare=False)
    watch: Watch = field(repr=False, compare=False)
    number: int = field(repr=False, compare=False)  # Among the writes of its block.

    @property
    def action(self) -> str:
        return f"wrote {self.label} = {self.value!s}"


class Writes(list[Write]):
    """Oldest first."""

    label = ""
    quotes: dict[int | None, str]  # The text of each line.

    def __repr__(self) -> str:
        def row(write: Write) -> str:
            who = f"thread {write.thread} of block {write.block}"
            return f"{who} wrote {write.value!s}   line {write.line}:   {self.quotes[write.line]}"

        rows = list(map(row, self if len(self) <= 2 * SHOWN else self[:SHOWN] + self[-SHOWN:]))
        rows[SHOWN:SHOWN] = ["..."] * (len(self) > 2 * SHOWN)
        return "\n  ".join([f"{self.label} has {counted(len(self), 'write')}", *rows])


class Collector(Observer):
    """Hands each batch of events to a function, which returns True when it has enough."""

    def __init__(self, take: Callable[[Machine, Array], bool], wanted: Watch | Special, *, follows_block: bool) -> None:
        self._take, self.follows_block = take, follows_block
        self.watch, self.special = (wanted, None) if isinstance(wanted, Watch) else (None, wanted)

    def on_steps(self, machine: Machine, slot: int, first: int, steps: Array) -> None:
        if first + len(steps) > self.pause_step:
            raise Enough

    def on_events(self, machine: Machine, events: Array) -> None:
        if self._take(machine, events):
            raise Enough


def first_special(replay: TracedLaunch, special: Special) -> FloatOrigin | None:
    found: list[FloatOrigin] = []

    def take(machine: Machine, events: Array) -> bool:
        block, thread, pc = events[["block", "thread", "pc"]].item(0)
        site, names = machine.kernel.locate(pc).site, replay.target.names
        text = "\n  ".join(names.quote(site))
        found.append(FloatOrigin(*machine.thread_name(block, thread), names.line(site), text, special))
        return True

    replay.run((0, 0, 0), Collector(take, special, follows_block=False))
    return found[0] if found else None


def find_writes(replay: TracedLaunch, block: Dim, element: Element) -> Writes:
    writes, target = Writes(), replay.target
    watch = element.watch._replace(rank=target.cluster_and_rank(block)[1])
    writes.label, writes.quotes = element.label, {}
    content = (
        replay.initial_bytes(watch.start, watch.size_bytes)
        if watch.space is Space.GLOBAL
        else bytearray(watch.size_bytes)
    )
    threads = list(map(replay.thread_name, range(target.threads_per_block)))
    counts: dict[int, int] = {}
    blocks: dict[int, Dim] = {}
    lines: dict[int, int | None] = {}

    def take(machine: Machine, events: Array) -> bool:
        columns = events[["block", "thread", "pc", "offset", "width"]].tolist()
        for (number, thread, pc, offset, width), data in zip(columns, events["data"]):
            start, stop = max(offset, 0), min(offset + width, len(content))
            content[start:stop] = data[start - offset : stop - offset].data
            if pc not in lines:
                line = lines[pc] = target.names.line(machine.kernel.locate(pc).site)
                writes.quotes[line] = target.entry.build.source.line_text(line or 0)
            if number not in blocks:
                blocks[number], counts[number] = machine.block_index(number), 0
            value = np.frombuffer(bytes(content), element.dtype)[0]
            writes.append(
                Write(blocks[number], threads[thread], lines[pc], value, element.label, watch, counts[number])
            )
            counts[number] += 1
        if len(writes) > MOST_WRITES:
            raise ArgumentError(
                f"{element.label} is written more than {MOST_WRITES:,} times\n  Debug a smaller launch."
            )
        return False

    replay.run(block, Collector(take, watch, follows_block=watch.space is not Space.GLOBAL))
    return writes


def last_write(replay: TracedLaunch, block: Dim, watch: Watch, step: int) -> tuple[Dim, Array] | None:
    """Returns the last write to some of a block's own bytes up to the end of a step, with the block that made it."""
    found: list[tuple[Dim, Array]] = []

    def take(machine: Machine, events: Array) -> bool:
        if len(earlier := events[events["step"] <= step]):
            found[:] = [(machine.block_index(int(earlier[-1]["block"])), earlier[-1])]
        return len(earlier) < len(events)

    collector = Collector(take, watch, follows_block=True)
    collector.pause_step = step
    replay.run(block, collector)
    return found[0] if found else None


def events_in_block(replay: TracedLaunch, block: Dim, wanted: Watch | Special, take: Callable[[Array], bool]) -> None:
    """Shows a function the events of one block, which have the numbers of its steps, until it returns True."""

    def take_own(machine: Machine, events: Array) -> bool:
        numbers = [item for item in np.unique(events["block"]).tolist() if machine.block_index(item) == block]
        return bool(numbers) and take(events[events["block"] == numbers[0]])

    replay.run(block, Collector(take_own, wanted, follows_block=True))


def event_of(replay: TracedLaunch, record: FloatOrigin | Write) -> Array | None:
    """Finds a record's event again, in a replay that counts the steps of its block."""
    skipped, found = record.number if isinstance(record, Write) else 0, np.zeros(0, TraceEvent.dtype)

    def take(events: Array) -> bool:
        nonlocal skipped, found
        found, skipped = events[skipped : skipped + 1], skipped - len(events)
        return skipped < 0

    events_in_block(replay, record.block, record.watch if isinstance(record, Write) else record.special, take)
    return found[0] if len(found) else None
