"""A kernel's SASS, as the hardware schedules it.

Beside each instruction the assembler stores how long the warp must stall after it, which of the warp's six scoreboards
count it until it has read its sources or written its result, and which scoreboards must be clear before it issues.
"""

import functools
import io
import re
import zlib
from typing import NamedTuple

from nbgpu.compiler import cache
from nbgpu.compiler.assembler import Binary, assemble
from nbgpu.compiler.disassembler import listing, section_of

NO_SCOREBOARD = 7
STATEMENT = re.compile(
    r'//## File "[^"]*", line (?P<line>\d+)|^(?P<label>\S+):$'
    r"|\*/\s+(?P<guard>@\S+ )?(?P<opcode>[\w.]+) ?(?P<operands>[^;\n]*);.*\n\s+/\* 0x(?P<control>\w+)",
    re.MULTILINE,
)
LABEL = re.compile(r"[\w$.]+")
ASSEMBLERS_OWN = re.compile(r"\$_*internal_\d+_\$__cuda_")  # A routine for an instruction such as a 64-bit division.
JUMPS = ("BRA", "BRX", "EXIT", "RET", "CALL", "BPT")


class MachineInstruction(NamedTuple):
    opcode: str
    operands: str
    is_guarded: bool
    ptx_line: int  # Where it came from. Zero in the assembler's own routines.
    stall: int
    write_scoreboard: int
    read_scoreboard: int
    wait_mask: int

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]


class MachineBlock(NamedTuple):
    instructions: range
    successors: tuple[int, ...]
    callee: int | None  # The first block of the assembler's own routine, if it ends by calling one.
    leaves: bool  # A warp may exit at its end, or leave the assembler's routine.


class MachineCode(NamedTuple):
    instructions: list[MachineInstruction]
    blocks: list[MachineBlock]


@functools.lru_cache(maxsize=32)
def read_machine_code(binary: Binary, symbol: str, arch: str) -> MachineCode:
    key = cache.key_of("scheduled code", binary.cubin)
    if not (parts := cache.load_parts(key)):
        text = listing(_with_ptx_lines(binary, arch), "--print-line-info-ptx", "--print-instruction-encoding")
        cache.store_parts(key, parts := [zlib.compress(text.encode(), level=1)])
    text, program = zlib.decompress(parts[0]).decode(), binary.program
    # Some callees have sections of their own.
    callees = sorted(item.name for item in program.functions_reached(symbol) if item.name != symbol)
    return _parse("\n".join(section_of(text, name) for name in (symbol, *callees)))


def _with_ptx_lines(binary: Binary, arch: str) -> bytes:
    """Returns a cubin that tells which line of the program's PTX each instruction came from."""
    from elftools.elf.elffile import ELFFile  # It is slow to import.

    ptx = binary.program.text
    stored = ELFFile(io.BytesIO(binary.cubin)).get_section_by_name(".nv_debug_ptx_txt")
    if stored and stored.data().count(0) == ptx.count("\n"):
        return binary.cubin
    if not re.search(r"\.loc\s", ptx):  # The assembler numbers no lines unless the PTX has some of its own.
        ptx = re.sub(r"(\.entry\s[^{;]*\{)", r"\1 .loc 1 1 0", ptx) + '\n.file 1 "PTX"\n'
    return assemble(ptx, arch, ("-lineinfo",)).cubin


def _parse(text: str) -> MachineCode:
    instructions: list[MachineInstruction] = []
    labels, ptx_line, is_routine = {}, 0, False
    for match in STATEMENT.finditer(text):
        if match["line"]:
            ptx_line = 0 if is_routine else int(match["line"])
        elif label := match["label"]:
            labels[label] = len(instructions)
            is_routine = is_routine if label.startswith(".L") else bool(ASSEMBLERS_OWN.match(label))
            ptx_line *= not is_routine
        else:
            control = int(match["control"], 16) >> 41
            fields = control & 15, control >> 5 & 7, control >> 8 & 7, control >> 11 & 63
            opcode = "NOP" if match["guard"] == "@!PT " else match["opcode"]  # It never runs.
            instructions.append(
                MachineInstruction(opcode, match["operands"].strip(), bool(match["guard"]), ptx_line, *fields)
            )
    return MachineCode(instructions, _split(instructions, labels))


def _split(instructions: list[MachineInstruction], labels: dict[str, int]) -> list[MachineBlock]:
    ends = (index + 1 for index, instruction in enumerate(instructions) if instruction.name in JUMPS)
    starts = sorted({0, *labels.values(), *ends} - {len(instructions)})
    numbers = {label: starts.index(start) for label, start in labels.items() if start < len(instructions)}
    spans = [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(instructions)])]
    lasts = [instructions[span[-1]] for span in spans]
    named = [[label for label in LABEL.findall(last.operands) if label in numbers] for last in lasts]
    routines = {number: own[0] for number, own in enumerate(named) if own and ASSEMBLERS_OWN.match(own[0])}
    # A function may return to any call.
    returns = [number + 1 for number, last in enumerate(lasts) if last.name == "CALL" and number not in routines]
    blocks = []
    for number, (span, last) in enumerate(zip(spans, lasts)):
        jumps = last.name in ("BRA", "BRX", "CALL") and number not in routines
        targets = [numbers[label] for label in named[number] if jumps]
        # A loop within one instruction of the PTX, such as a compare-and-swap's, is taken to run once.
        if targets == [number] and ("ANY" in last.opcode or len({instructions[at].ptx_line for at in span}) == 1):
            targets = []
        is_conditional = last.is_guarded or (last.name == "BRA" and "," in last.operands)
        if is_conditional or last.name not in JUMPS or (last.name == "CALL" and not targets):
            targets.append(number + 1)
        if last.name == "RET" and last.ptx_line:
            targets += returns
        successors = tuple(target for target in targets if target < len(spans))
        leaves = last.name == "EXIT" or (last.name == "RET" and not last.ptx_line)
        blocks.append(MachineBlock(span, successors, numbers.get(routines.get(number, "")), leaves))
    return blocks
