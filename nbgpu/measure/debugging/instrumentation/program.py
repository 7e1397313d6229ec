"""A kernel's program, with all that the debugger adds to it."""

import dataclasses
import functools
from typing import NamedTuple

from nbgpu.compiler.build import Build, CppBuild, DescribedBuild, Entry
from nbgpu.compiler.dwarf import DebugInfo
from nbgpu.compiler.mangling import function_name
from nbgpu.measure.debugging.instrumentation import floats, pinning
from nbgpu.measure.debugging.instrumentation.listing import Listing
from nbgpu.measure.debugging.instrumentation.stops import LOCATION, Stop, StopFinder
from nbgpu.ptx.program import Function, Program


class TracedProgram(NamedTuple):
    program: Program
    stops: list[Stop]  # By number.
    stop_at: dict[int, Stop]  # By the line of an instruction in the PTX.
    info: DebugInfo | None


@functools.lru_cache(maxsize=8)
def instrument(entry: Entry) -> TracedProgram:
    """PTX from another compiler is taken as it is: it has lines, and no variables."""
    build, info = entry.build, None
    if isinstance(build, CppBuild):
        info = pinning.pinned_build(build, functools.partial(_users_functions, entry))
    elif isinstance(build, DescribedBuild) and entry.symbol in build.debug_program.functions:  # A whole program's.
        info = build.debug_info
    original = info.program if info else build.binary.program
    traced = TracedProgram(dataclasses.replace(original, functions=dict(original.functions)), [], {}, info)
    traced.program.functions.pop(pinning.PIN, None)
    fused = floats.fused_in(build.binary.program.functions_reached(entry.symbol))
    for function in traced.program.functions_reached(entry.symbol):
        traced.program.functions[function.name] = _instrument(function, build, info, fused, traced)
    return traced


def _instrument(
    function: Function, build: Build, info: DebugInfo | None, fused: floats.Fused, traced: TracedProgram
) -> Function:
    listing, finder = Listing(function), None
    if floats.is_math_function(listing):
        floats.check_math_function(listing)
        return listing.finished()
    if info and LOCATION.search(function.text):
        pinning.remove_pins(listing)
        floats.fuse_products(listing := Listing(listing.finished()), fused)
    if _has_users_lines(function, build):
        scope = info.scope(function.name) if info else None
        finder = StopFinder(listing, function_name(function.name), scope, build.source_of, traced.stops)
        chains = zip(listing.instructions, finder.chains)
        traced.stop_at.update((instruction.line, chain[-1]) for instruction, chain in chains if chain)
    floats.check_operations(listing)
    if finder:
        finder.mark()
    return listing.finished()


def _users_functions(entry: Entry, program: Program) -> list[Function]:
    return [item for item in program.functions_reached(entry.symbol) if _has_users_lines(item, entry.build)]


def _has_users_lines(function: Function, build: Build) -> bool:
    numbers = {int(number) for number, _ in LOCATION.findall(function.text)}
    return any(build.source_of(function.files.get(number, "")) for number in numbers)
