"""Makes a `Profile` from a launch."""

import dataclasses
import math
from collections.abc import Collection

from nbgpu.compiler.source import Source
from nbgpu.measure.estimating.constants import constants_for
from nbgpu.measure.estimating.machine_code import read_machine_code
from nbgpu.measure.estimating.model import Model
from nbgpu.measure.profiling import findings
from nbgpu.measure.profiling.counter import Tally
from nbgpu.measure.profiling.report import Counts, Detail, Profile
from nbgpu.measure.profiling.roofline import place_on_roofline
from nbgpu.measure.profiling.survey import Survey, survey
from nbgpu.measure.profiling.target import ProfileTarget
from nbgpu.sizes import SECTOR_BYTES

ROUGH_EFFORT = 1 / 32
THE_REST = "the rest of a launch that is too long to simulate"


def summarize(target: ProfileTarget, max_blocks: int | None, detail: Detail) -> Profile:
    surveyed = survey(target, max_blocks, ROUGH_EFFORT if detail is Detail.ROUGH else 1)
    profile, entry, info = _count(target, surveyed), target.entry, target.info
    if detail is Detail.COUNTS:
        return profile
    code = read_machine_code(entry.build.binary.plain, entry.symbol, info.target())
    model = Model.of(
        code, surveyed.tracer.trace, info, constants_for(info), profile.blocks_per_sm, profile.shared_bytes
    )
    left_out = THE_REST if surveyed.is_incomplete else surveyed.tracer.unknown_wait
    profile = dataclasses.replace(profile, estimate=dataclasses.replace(model.estimate, left_out=left_out))
    if detail is not Detail.ALL:
        return profile
    return dataclasses.replace(profile, findings=findings.find(profile, surveyed.tracer.traffic, target.names, model))


def _count(target: ProfileTarget, surveyed: Survey) -> Profile:
    counter, sampled_blocks, note, has_sampled_loops, is_incomplete = surveyed
    entry, info, shape = target.entry, target.info, target.shape
    source, resources = entry.build.source, entry.resources
    tallies, units = counter.lines, counter.units
    totals, nothing = Counts(**sum(tallies.values(), Tally())), Counts()
    lines = {line: Counts(**tallies[line]) if line in tallies else nothing for line in range(1, len(source.lines))}
    if entry.build.unit:
        shown = _definitions(source, {line for line in tallies if line})
    else:  # Of PTX, which may have thousands of lines, only those that ran.
        shown = sorted(line for line in tallies if line)
    needs = {
        "threads_per_block": target.threads_per_block,
        "registers_per_thread": resources.registers,
        "shared_mem_bytes": resources.shared_bytes + shape.shared_mem_bytes,
        "barriers": resources.barriers,
    }
    residency = info.residency(**needs)
    return Profile(
        kernel=entry.name,
        device=info.model,
        grid_dim=shape.grid_dim,
        block_dim=shape.block_dim,
        lines=lines,
        totals=totals,
        source={line: source.lines[line - 1].expandtabs(4).rstrip() for line in shown if line in lines},
        registers=resources.registers,
        spill_bytes=resources.spill_bytes,
        local_bytes=resources.local_bytes,
        shared_bytes=needs["shared_mem_bytes"],
        occupancy=info.occupancy(**needs),
        blocks_per_sm=residency.blocks,
        limited_by=residency.limited_by,
        roofline=place_on_roofline(info, units, totals.global_sectors * SECTOR_BYTES, counter.footprint_bytes),
        findings=(),
        total_blocks=math.prod(shape.grid_dim),
        sampled_blocks=sampled_blocks,
        note=note,
        has_sampled_loops=has_sampled_loops,
        is_incomplete=is_incomplete,
    )


def _definitions(source: Source, lines: Collection[int]) -> list[int]:
    """Returns all the lines of the outermost definitions that hold some of `lines`."""
    shown, depth, start = set(lines), 0, 0
    for text, line in source.tokens:
        start = start or line
        depth += (text == "{") - (text == "}")
        if depth <= 0 and text[0] in "};#":
            if any(start <= number <= line for number in lines):
                shown.update(range(start, line + 1))
            depth = start = 0
    return sorted(shown)
