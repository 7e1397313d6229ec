"""What `timeline` returns."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.wording import aligned, counted, duration

RECORD = np.dtype(
    [(name, "i8") for name in ("start", "end", "cycles", "block")]
    + [(name, "i4") for name in ("region", "sm", "warp", "lanes", "depth")]
)


class Region(NamedTuple):
    """All the visits to one region. Lengths are in the timeline's `unit`, and include the regions inside."""

    name: str
    visits: int
    depth: int
    median: float
    longest: int
    share: float  # Of the time in outermost regions.
    median_cycles: float


@dataclass(frozen=True, repr=False, eq=False)
class Timeline:
    """`records` has a row for each time that a warp entered a region; its `region` is an index into `names`."""

    kernel: str
    device: str | None  # None for the simulator.
    names: tuple[str, ...]
    records: Array
    dropped: int

    @property
    def unit(self) -> str:
        """On a GPU, "ns". The simulator counts its own "steps", which are not a time."""
        return "ns" if self.device else "steps"

    @property
    def regions(self) -> dict[str, Region]:
        records, result = self.records, {}
        lengths = records["end"] - records["start"]
        total = max(int(lengths[records["depth"] == 0].sum()), 1)
        for index, name in enumerate(self.names):
            own = records["region"] == index
            result[name] = Region(
                name,
                int(own.sum()),
                int(records["depth"][own].min()),
                float(np.median(lengths[own])),
                int(lengths[own].max()),
                int(lengths[own].sum()) / total,
                float(np.median(records["cycles"][own])),
            )
        return result

    @property
    def summary(self) -> str:
        span = self.spell(int(self.records["end"].max(initial=0)))
        where = f"{self.device}, {span}" if self.device else f"no GPU: {span} of the simulator, which are not a time"
        if not self.dropped:
            sm_count = len(np.unique(self.records["sm"]))
            return f"{where}, on {counted(sm_count, 'SM')}"
        return (
            f"{where}. {self.dropped:,} late records were dropped: "
            f"pass max_records={len(self.records) + self.dropped} to keep them all."
        )

    def spell(self, length: float) -> str:
        return duration(length / 1e6) if self.device else f"{length:,.0f} steps"

    def fields(self, region: Region) -> dict[str, str]:
        """Returns what there is to say of a region, by heading."""
        cycles = f" ({region.median_cycles:,.0f} cycles)" if self.device else ""
        return {
            "visits": f"{region.visits:,}",
            "median": f"{self.spell(region.median)}{cycles}",
            "longest": self.spell(region.longest),
            "share": f"{region.share:.0%}",
        }

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes a Chrome trace, which Perfetto opens: a process for each SM, and a thread for each warp."""
        where = self.device or "simulator: 1 µs stands for 1 step, and is not a time"
        scale = 1e-3 if self.device else 1
        events: list[dict[str, Any]] = []
        # Perfetto keeps 0 for the idle task, and takes a thread with its process's number as the main one.
        for sm in np.unique(self.records["sm"]).tolist():
            events.append({"ph": "M", "name": "process_name", "pid": sm + 1, "args": {"name": f"SM {sm} ({where})"}})
        threads: dict[tuple[int, int, int, int], int] = {}
        for start, end, cycles, block, region, sm, warp, lanes, track in self._on_tracks():
            if (key := (sm, block, warp, track)) not in threads:
                threads[key] = len(threads) + (1 << 16)
                name = {"name": f"block {block}, warp {warp}" + " (overlapping)" * bool(track)}
                events.append({"ph": "M", "name": "thread_name", "pid": sm + 1, "tid": threads[key], "args": name})
            times = {"ts": round(start * scale, 3), "dur": round((end - start) * scale, 3)}
            details = {"lanes": lanes} | ({"cycles": cycles} if self.device else {})
            events.append(
                {"ph": "X", "name": self.names[region], "pid": sm + 1, "tid": threads[key], **times, "args": details}
            )
        about = {"kernel": self.kernel, "summary": self.summary}
        file = Path(path).expanduser()
        file.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns", "otherData": about}), "utf-8")
        return file

    def _on_tracks(self) -> list[tuple[int, ...]]:
        """A viewer drops a slice that straddles another's end, so such a slice gets a track of its own."""
        rows: list[tuple[int, ...]] = []
        ends: dict[tuple[int, int, int], list[int]] = {}
        for start, end, cycles, block, region, sm, warp, lanes, _ in self.records.tolist():
            track = 0
            while True:
                stack = ends.setdefault((block, warp, track), [])
                while stack and stack[-1] <= start:
                    stack.pop()
                if not stack or end <= stack[-1]:
                    break
                track += 1
            stack.append(end)
            rows.append((start, end, cycles, block, region, sm, warp, lanes, track))
        return rows

    def __repr__(self) -> str:
        rows = [
            ("  " * region.depth + name, "   ".join(f"{key} {text}" for key, text in self.fields(region).items()))
            for name, region in self.regions.items()
        ]
        return aligned(f"timeline of {self.kernel}", self.summary, rows)
