"""Builds a kernel's guarded copy."""

import re
from collections.abc import Collection, Sequence

from nbgpu.backend import NamesFor
from nbgpu.compiler.assembler import Binary, assemble
from nbgpu.compiler.cache import Output
from nbgpu.errors import CompileError
from nbgpu.faults import Site
from nbgpu.guarding.library import link
from nbgpu.info import Info
from nbgpu.ptx.guards.layout import looks_up
from nbgpu.ptx.guards.rewriter import guard
from nbgpu.ptx.guards.survey import GuardSurvey
from nbgpu.ptx.program import parse

ALWAYS_LAUNCHABLE_REGISTERS = 64
TOLERABLE_SPILL_BYTES = 64
MOST_REGISTERS = 255
MAY_WAIT = re.compile(r"\.(volatile|acquire|relaxed)\b|atom\.|%envreg")


def survey_of(binary: Binary, symbol: str, bounded: Sequence[int], names_for: NamesFor) -> GuardSurvey:
    waives = names_for(b"").waives
    return GuardSurvey(binary.program, symbol, bounded, lambda site: waives(Site(site.trace, site.ptx_line), "bounds"))


class GuardedCopy:
    """The program, complete but for the addresses of its variables."""

    def __init__(self, survey: GuardSurvey, is_repeat: bool) -> None:
        self.layout = guard(survey, is_repeat)
        self.program = parse(link(self.layout.text, survey.program.target))
        self.looks_up = looks_up(self.layout.text)
        self.prints = "vprintf" in survey.reachable


def assemble_like(plain: Binary, symbols: Collection[str], info: Info, text: str) -> Output:
    """Assembles rewritten kernels so that they launch wherever the plain ones do, and as many blocks fit at once.

    That is quicker even with a few spills. With many, a kernel gets more registers, unless its blocks may wait.
    """
    registers = max((plain.resources[symbol].registers for symbol in symbols), default=1)
    try:
        output = assemble(text, info.target(), _register_limit(registers, info))
    except CompileError as error:
        if "register target" not in str(error):
            raise
        # Some matrix products refuse a limit that is no lower than what they use.
        enough = ALWAYS_LAUNCHABLE_REGISTERS if registers < ALWAYS_LAUNCHABLE_REGISTERS else MOST_REGISTERS
        return assemble(text, info.target(), _register_limit(enough, info))
    resources = Binary.of(output).resources
    spills = (resources[symbol].spill_bytes - plain.resources[symbol].spill_bytes for symbol in symbols)
    if max(spills, default=0) <= TOLERABLE_SPILL_BYTES or registers >= ALWAYS_LAUNCHABLE_REGISTERS:
        return output
    if any(MAY_WAIT.search(item.text) for symbol in symbols for item in plain.program.functions_reached(symbol)):
        return output
    return assemble(text, info.target(), _register_limit(ALWAYS_LAUNCHABLE_REGISTERS, info))


def _register_limit(registers: int, info: Info) -> tuple[str, ...]:
    warps = min(info.warps_that_fit(max(registers, 1)), info.warps_per_multiprocessor)
    most = max(count for count in range(registers, MOST_REGISTERS + 1) if info.warps_that_fit(max(count, 1)) >= warps)
    return (f"-maxrregcount={most}",)
