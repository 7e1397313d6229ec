"""Reads a kernel's machine code, SASS, with NVIDIA's disassembler."""

import re
import shutil
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from nbgpu.errors import DeviceError
from nbgpu.ptx.syntax import SourceLine

PLACE = re.compile(r'"(.*?)", line (\d+)')
INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s*(.*?)\s*;")
LABEL = re.compile(r"(\S+):")


class AssemblyLine(NamedTuple):
    """An instruction, or a label with its colon."""

    text: str
    trace: tuple[SourceLine, ...]  # The innermost line first, then each call that inlined it.


def find_disassembler() -> str | None:
    """The wheel goes first: one on the PATH may be older than our compiler."""
    wheels = metadata.distributions(name="nvidia-cuda-nvdisasm")
    files = (str(file.locate()) for wheel in wheels for file in wheel.files or () if file.stem == "nvdisasm")
    return next(files, None) or shutil.which("nvdisasm")


def disassemble(cubin: bytes, symbol: str) -> list[AssemblyLine]:
    """Returns the code of one kernel, and of the functions that it calls."""
    return _statements(section_of(listing(cubin, "--print-line-info-inline"), symbol))


def section_of(text: str, symbol: str) -> str:
    return text.partition(f"\n.text.{symbol}:\n")[2].partition("\n//---")[0]


def listing(cubin: bytes, *flags: str) -> str:
    """Returns the code of a whole module, as the disassembler prints it."""
    install = 'pip install "nvidia-cuda-nvdisasm"'
    if not (program := find_disassembler()):
        raise DeviceError(f"SASS needs NVIDIA's disassembler: {install}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "module.cubin")
        path.write_bytes(cubin)
        command = [program, "--print-code", *flags, str(path)]
        result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", check=False)
    if result.returncode:
        raise DeviceError(f"{program} failed: {result.stderr.strip()}\n  For a newer one: {install} --upgrade")
    return result.stdout


def _statements(section: str) -> list[AssemblyLine]:
    statements: list[AssemblyLine] = []
    trace: tuple[SourceLine, ...] = ()
    is_trace_open = False
    targets = set(re.findall(r"[\w$.]+", " ".join(INSTRUCTION.findall(section))))
    for line in section.splitlines():
        if "//## File" in line:
            places = (SourceLine(file, int(number)) for file, number in PLACE.findall(line))
            trace, is_trace_open = tuple(dict.fromkeys([*(trace if is_trace_open else ()), *places])), True
        elif match := INSTRUCTION.match(line):
            statements.append(AssemblyLine(" ".join(match[1].split()), trace))
            is_trace_open = False
        elif (match := LABEL.fullmatch(line)) and match[1] in targets:
            statements.append(AssemblyLine(line, ()))
            trace = () if line.startswith("$") else trace  # The compiler's own routines have no lines.
    # What follows the last real instruction is padding: a branch to itself, and NOPs.
    while statements and (statements[-1].text == "NOP" or statements[-1].text.endswith(":")):
        statements.pop()
    if len(statements) > 1 and statements[-1].text == f"BRA `({statements[-2].text[:-1]})":
        del statements[-2:]
    return statements
