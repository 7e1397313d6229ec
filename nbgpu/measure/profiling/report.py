"""What `profile` returns. It is all plain data."""

import dataclasses
import enum
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nbgpu.errors import ArgumentError
from nbgpu.faults import Dim
from nbgpu.measure.estimating.result import UNCALIBRATED, Estimate
from nbgpu.measure.profiling.roofline import Roofline
from nbgpu.wording import duration

TEXT_WIDTH = 110
TIME = "estimated_time"  # The column.
NOTHING_FOUND = "Nothing stands out."
LEAST_GAIN_MS = 5e-5
CYCLES_PER_SECTOR, CYCLES_PER_INSTRUCTION, CYCLES_PER_COLLISION = 2, 0.25, 2


class Detail(enum.Enum):
    """How much of a profile another tool needs."""

    COUNTS = enum.auto()
    ESTIMATE = enum.auto()  # Those too, but no findings.
    ROUGH = enum.auto()  # The same, from a much smaller sample.
    ALL = enum.auto()


@dataclass(frozen=True)
class Counts:
    """What one line did, or the whole kernel. A request is one warp running one memory instruction."""

    instructions: int = 0  # Of PTX, once for each warp.
    thread_instructions: int = 0  # The same, once for each thread.
    divergent_branches: int = 0  # The times that a warp split.
    barriers: int = 0  # Once for each warp.
    global_requests: int = 0
    global_sectors: int = 0  # Of 32 bytes.
    ideal_sectors: int = 0  # What the same requests would take, were each one's elements side by side.
    shared_requests: int = 0
    shared_passes: int = 0
    bank_conflicts: int = 0  # The extra passes: a 32-way conflict counts 31.
    atomics: int = 0  # Once for each thread.
    atomic_collisions: int = 0  # Those whose address a lower lane of the same request has too.
    local_sectors: int = 0
    flops: int = 0
    tensor_flops: int = 0  # The part of `flops` that tensor cores do.

    @property
    def coalescing(self) -> float:
        """`ideal_sectors` as a fraction of `global_sectors`."""
        return self.ideal_sectors / self.global_sectors if self.global_sectors else 1.0

    @property
    def active_lanes(self) -> float:
        """How many of a warp's 32 lanes took part in the average instruction."""
        return self.thread_instructions / self.instructions if self.instructions else 0.0

    @property
    def cost(self) -> float:
        """A rough sum of the work, for ranking one thing against another. It is no prediction of time."""
        return (
            CYCLES_PER_SECTOR * (self.global_sectors + self.local_sectors)
            + CYCLES_PER_COLLISION * self.atomic_collisions
            + CYCLES_PER_INSTRUCTION * self.instructions
            + self.shared_passes
        )

    def __repr__(self) -> str:
        return f"Counts({', '.join(f'{name}={value}' for name, value in vars(self).items() if value)})"


COLUMNS = (*(item.name for item in dataclasses.fields(Counts)), "coalescing", "active_lanes", "cost", TIME)
USUAL_COLUMNS = (
    *("instructions", "global_sectors", "coalescing", "bank_conflicts"),
    *("divergent_branches", "atomics", "local_sectors", "flops"),
)


@dataclass(frozen=True)
class Finding:
    kind: str  # Such as "uncoalesced" or "bank_conflicts".
    line: int | None
    problem: str
    cure: str
    saving_ms: float | None = None  # What the cure alone would take off the estimate.

    @property
    def gain(self) -> str:
        if self.saving_ms is None:
            return ""
        return (
            f"Estimated gain: {duration(self.saving_ms)}." if self.saving_ms >= LEAST_GAIN_MS else "Little gain here."
        )

    def __str__(self) -> str:
        return f"{f'Line {self.line}: ' if self.line else ''}{self.problem} {self.cure} {self.gain}".rstrip()


@dataclass(frozen=True, repr=False)
class Table:
    """Source lines with some counts beside each."""

    columns: tuple[str, ...]
    rows: tuple[tuple[int | None, str, Counts], ...]  # The last has no number, and holds the totals.
    note: str = ""
    line_ms: Mapping[int | None, float] | None = None  # Estimates, for the same rows.

    def share_of_time(self, line: int | None) -> float:
        return self.line_ms.get(line, 0) / self.line_ms[None] if self.line_ms and self.line_ms[None] else 0

    def cells(self, counts: Counts, line: int | None = None) -> list[str]:
        """Returns a row's figures. Zeros are left blank."""
        special = {
            TIME: f"{self.share_of_time(line):.0%}" if self.share_of_time(line) >= 0.005 else "",
            "coalescing": f"{counts.coalescing:.0%}" if counts.global_sectors else "",
            "active_lanes": f"{counts.active_lanes:.1f}" if counts.instructions else "",
        }
        return [special[name] if name in special else _count(getattr(counts, name)) for name in self.columns]

    def figures(self) -> list[list[str]]:
        *lines, totals = (self.cells(counts, line) for line, _, counts in self.rows)
        return [*lines, [cell or ("" if name == "coalescing" else "0") for name, cell in zip(self.columns, totals)]]

    def __repr__(self) -> str:
        upper, _, lower = zip(*(name.rpartition("_") for name in self.columns))
        cells = [upper] * any(upper) + [lower] + [tuple(row) for row in self.figures()]
        sources = [("", "")] * any(upper) + [("line", "")] + [(str(line or ""), text) for line, text, _ in self.rows]
        widths = [max(map(len, column)) for column in zip(*cells)]
        lines = [
            "  ".join([*map(str.rjust, row, widths), number.rjust(4), text]).rstrip()
            for row, (number, text) in zip(cells, sources)
        ]
        return "\n".join([*lines, *textwrap.wrap(self.note, TEXT_WIDTH)])


@dataclass(frozen=True, repr=False)
class Profile:
    kernel: str
    device: str
    grid_dim: Dim
    block_dim: Dim
    lines: dict[int, Counts]  # For every line of the source.
    totals: Counts
    source: dict[int, str]  # The lines of the functions that ran.
    registers: int  # For each thread.
    spill_bytes: int
    local_bytes: int
    shared_bytes: int  # For each block, with the launch's `shared_mem_bytes`.
    occupancy: float
    blocks_per_sm: int
    limited_by: tuple[str, ...]
    roofline: Roofline
    findings: tuple[Finding, ...]  # The one that would save most time first.
    total_blocks: int
    sampled_blocks: int
    note: str  # Says so if the grid was sampled.
    estimate: Estimate | None = None  # A report from release 0.1.0 has none.
    measured_ms: float | None = None  # With a GPU.
    has_sampled_loops: bool = False
    is_incomplete: bool = False  # The simulator ran out of time.

    @property
    def estimate_ms(self) -> float | None:
        """The predicted time, with a cold L2."""
        return self.estimate.milliseconds if self.estimate else None

    @property
    def bottleneck(self) -> str | None:
        """What limits the predicted time, in words."""
        return self.estimate.bottleneck if self.estimate else None

    @property
    def is_sampled(self) -> bool:
        return self.sampled_blocks < self.total_blocks or self.has_sampled_loops

    @property
    def title(self) -> str:
        blocks, threads = _counted(self.grid_dim, "block"), _counted(self.block_dim, "thread")
        return f"{self.kernel} on the {self.device}: {blocks} of {threads}"

    def table(self, *columns: str) -> Table:
        """Returns the source with the named counts beside it. By default they are the usual ones that are not zero."""
        if unknown := [name for name in columns if name not in COLUMNS]:
            raise ArgumentError(f"a profile has no column {unknown[0]!r}\n  Choose from {', '.join(COLUMNS)}.")
        usual = [name for name, cell in zip(USUAL_COLUMNS, Table(USUAL_COLUMNS, ()).cells(self.totals)) if cell]
        rows = [(line, text, self.lines[line]) for line, text in self.source.items()]
        line_ms: dict[int | None, float] | None = None
        if self.estimate:
            usual, line_ms = [TIME, *usual], {None: self.estimate.running_ms, **dict(self.estimate.line_ms.items())}
        return Table(columns or tuple(usual), (*rows, (None, "total", self.totals)), self.note, line_ms)

    def times(self) -> dict[str, str]:
        """Returns what there is to say of the time, by heading."""
        if not (estimate := self.estimate):
            return {}
        caveat = "not a measurement" if estimate.is_calibrated else UNCALIBRATED
        return {
            "estimate": f"{estimate.time} with a cold L2 ({caveat})",
            **({"leaves out": estimate.left_out} if estimate.left_out else {}),
            **({"measured": duration(self.measured_ms)} if self.measured_ms else {}),
            "limited by": estimate.bottleneck,
            "launch": f"{duration(estimate.launch_ms)} of the estimate; the shares are of the rest",
            "busy": estimate.shares(estimate.busy_ms) or "no resource, to speak of",
            "waits for": estimate.shares(estimate.waiting_ms),
        }

    def facts(self) -> dict[str, str]:
        spills = f"{self.spill_bytes:,} bytes spilled" if self.spill_bytes else "no spills"
        limit = f", limited by {' and '.join(self.limited_by)}" if self.occupancy < 1 else ""
        return {
            "registers": f"{self.registers} per thread, {spills}",
            "memory": f"{self.shared_bytes:,} bytes shared per block, {self.local_bytes:,} local per thread",
            "occupancy": f"{self.occupancy:.0%}, with {_counted([self.blocks_per_sm], 'block')} per SM{limit}",
            "roofline": str(self.roofline),
        }

    def __repr__(self) -> str:
        facts = [f"{name:<11}{value}" for name, value in (self.times() | self.facts()).items()]
        findings = [
            textwrap.fill(str(finding), TEXT_WIDTH, initial_indent=f"{number}. ", subsequent_indent="   ")
            for number, finding in enumerate(self.findings, 1)
        ]
        return "\n".join([self.title, "", repr(self.table()), "", *facts, "", *(findings or [NOTHING_FOUND])])


def _count(value: float) -> str:
    return f"{value:,.0f}" if value else ""


def _counted(dim: Sequence[int], noun: str) -> str:
    while len(dim) > 1 and dim[-1] == 1:
        dim = dim[:-1]
    return " x ".join(f"{size:,}" for size in dim) + f" {noun}{'s' * (list(dim) != [1])}"
