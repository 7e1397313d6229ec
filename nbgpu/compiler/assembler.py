"""Turns PTX into machine code with nvJitLink, and reads the assembler's report."""

import io
import re
from dataclasses import dataclass
from typing import NamedTuple

from nbgpu.compiler import cache, worker
from nbgpu.compiler.cache import Output
from nbgpu.compiler.pool import POOL
from nbgpu.compiler.toolkit import linker, toolkit
from nbgpu.errors import CompileError
from nbgpu.ptx.program import Program, parse


class Resources(NamedTuple):
    registers: int
    shared_bytes: int
    local_bytes: int
    barriers: int
    spill_bytes: int  # What the stores of spilled registers add up to, in the code of one thread.


@dataclass(eq=False)
class Binary:
    """One compiled program, in both forms."""

    program: Program
    cubin: bytes
    resources: dict[str, Resources]  # By kernel symbol.
    unchecked: "Binary | None" = None  # If the machine code is that of a build without tensors' index checks.

    @property
    def plain(self) -> "Binary":
        """What an unguarded launch runs, with the very PTX that its machine code came from."""
        return self.unchecked or self

    @staticmethod
    def of(output: Output) -> "Binary":
        return Binary(parse(output.ptx), output.cubin, _resources(output.log))


def assemble(ptx: str, arch: str, options: tuple[str, ...] = ()) -> Output:
    key = cache.key_of(toolkit(), ptx, arch, options)
    if output := cache.load(key):
        return output
    try:
        output = _link(ptx, arch, options)
    except CompileError as error:
        if not (newest := re.match(r"Unsupported \.version [89]\..* current version is '([\d.]+)'", str(error))):
            raise
        # Other compilers name their newest version of CUDA 12 or 13, needed or not. What is really new still fails.
        ptx = re.sub(r"(?m)^([ \t]*\.version[ \t]+)[\d.]+", rf"\g<1>{newest[1]}", ptx, count=1)
        output = _link(ptx, arch, options)
    if (padded := _with_dynamic_shared_aligned(ptx, output.cubin)) != ptx:
        output = _link(padded, arch, options)._replace(ptx=ptx)
    cache.store(key, output)
    return output


def _with_dynamic_shared_aligned(ptx: str, cubin: bytes) -> str:
    """Some linkers align `extern __shared__` to 16 bytes at most. Padding what precedes it cures that."""
    alignment = max(map(int, re.findall(r"\.extern\s+\.shared\s+\.align\s+(\d+)", ptx)), default=0)
    if alignment <= 16:
        return ptx
    from elftools.elf.elffile import ELFFile

    sizes = {section.name: section["sh_size"] for section in ELFFile(io.BytesIO(cubin)).iter_sections()}

    def pad(start: re.Match[str]) -> str:
        missing = -sizes.get(f".nv.shared.{start[1]}", 0) % alignment
        # The store never runs, but keeps the array.
        return start[0] + bool(missing) * (
            f"{{ .shared .align 1 .b8 nbgpu_padding[{missing}]; .reg .b32 size; .reg .pred never;"
            "mov.u32 size, %nctaid.z; setp.eq.u32 never, size, 77777; @never st.volatile.shared.u8 "
            "[nbgpu_padding], size; }"
        )

    return re.sub(r"\.entry\s+([\w$]+)[^{]*\{", pad, ptx)


def _link(ptx: str, arch: str, options: tuple[str, ...]) -> Output:
    paths, flags = linker(), [f"-arch={arch}", "-Xptxas=-v", "-no-cache", *options]  # `linker` may need a worker.
    with POOL.borrow() as process:
        status, log, _, cubin, _ = process.call(worker.link_ptx, paths, ptx, flags)
    if status:
        raise _refusal(log.strip() or f"nvJitLink's status is {status}", ptx)
    return Output(ptx, cubin, log)


def _refusal(log: str, ptx: str) -> CompileError:
    match = re.search(r"line (\d+); (?:error|fatal)\s*: (.*)", log)
    if not match:
        return CompileError(f"the PTX does not assemble\n  {log}")
    line = int(match[1])
    text = "".join(ptx.split("\n")[line - 1 : line]).strip()
    return CompileError(f"{match[2]}\n  PTX, line {line}:   {text[:200]}", line)


def _resources(log: str) -> dict[str, Resources]:
    def number(pattern: str, text: str) -> int:
        match = re.search(pattern, text)
        return int(match[1]) if match else 0

    _, *parts = re.split(r"Compiling entry function '([^']+)'", log)
    return {
        symbol: Resources(
            registers=number(r"Used (\d+) registers", report),
            shared_bytes=number(r"(\d+) bytes smem", report.partition("Used")[2].partition("\n")[0]),
            local_bytes=max(number(r"(\d+) bytes stack frame", report), number(r"(\d+) bytes cumulative", report)),
            barriers=number(r"used (\d+) barriers", report),
            spill_bytes=number(r"(\d+) bytes spill stores", report),
        )
        for symbol, report in zip(parts[::2], parts[1::2])
    }
