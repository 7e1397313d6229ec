"""Explains what to do with a whole CUDA program that was pasted in, `main` and all."""

import re

from nbgpu.compiler.source import COMMENT, Source
from nbgpu.errors import CompileError

LAUNCH = re.compile(r"(\w+)\s*(?:<([^<>;]{0,200})>\s*)?<<<([^;]{0,400}?)>>>\s*\(([^;]{0,1000})\)\s*;")
KEYWORDS = ("grid_dim", "block_dim", "shared_mem_bytes")


def main_line(source: Source) -> int | None:
    words = [token.text for token in source.tokens]
    for index, word in enumerate(words):
        before = words[max(index - 3, 0) : index]
        returns_like_main = before[-1:] in (["int"], ["void"], ["auto"])
        if word == "main" and returns_like_main and not {"__global__", "__device__"} & set(before):
            return source.tokens[index].line
    return None


def launch_lines(source: Source) -> list[int]:
    """Returns the line of each `<<<`, and the one before it, where the kernel's name may stand."""
    return [line for token in source.tokens if token.text == "<<<" for line in (token.line, token.line - 1)]


def refusal(source: Source, line: int) -> CompileError:
    launch = "kernel(arguments, grid_dim=blocks, block_dim=threads)"
    if match := LAUNCH.search(re.sub(COMMENT, "", source.code, flags=re.DOTALL)):
        name, template_arguments, shape, arguments = (" ".join((part or "").split()) for part in match.groups())
        sizes = re.split(r",(?![^()]*\))", shape.replace("dim3", ""))
        words = [arguments, *(f"{keyword}={size.strip()}" for keyword, size in zip(KEYWORDS, sizes))]
        launch = f"{name}{f'[{template_arguments}]' if template_arguments else ''}({', '.join(filter(None, words))})"
    return CompileError(
        "this is host code, and here Python is the host\n"
        f"  {source.quote(line)}\n"
        "  Keep the kernels. Remove `main` and each `<<<...>>>`, and launch from Python, with NumPy arrays:\n"
        f"    {launch}",
        line,
    )
