"""The sampler's process: `python -m nbgpu.runtime.sampler.child`. It ends when its parent closes its input."""

import functools
import pickle
import sys
from collections.abc import Callable
from typing import Any

from nbgpu.compiler.assembler import Binary
from nbgpu.errors import Error
from nbgpu.faults import Fault, Names
from nbgpu.host import reply_pipe
from nbgpu.ptx.program import parse
from nbgpu.runtime.sampler.messages import BytesWanted, Explained, NameWanted, SampleJob, SampleResult, send
from nbgpu.simulator import sampling

Ask = Callable[[BytesWanted | NameWanted], Any]


class ParentsNames:
    """Stands in for a launch's `Names`, whose sources and compiler only the parent has."""

    def __init__(self, ask: Ask, packed: bytes) -> None:
        self._ask, self._packed = ask, packed

    def __getattr__(self, attribute: str) -> Any:
        def ask(*arguments: Any) -> Any:
            return self._ask(NameWanted(self._packed, attribute, arguments))

        is_property = isinstance(getattr(Names, attribute), property)
        return self._ask(NameWanted(self._packed, attribute, None)) if is_property else ask

    def error(self, fault: Fault) -> Error:
        explained = Explained(fault.explain(self))
        return self._ask(NameWanted(self._packed, "error", (explained,)))


def run(job: SampleJob, ask: Ask) -> SampleResult:
    def read(region: int, offset: int, size_bytes: int) -> bytes | None:
        return ask(BytesWanted(region, offset, size_bytes))

    program, layout = parse(job.ptx), job.layout
    sample, copies = sampling.SampledLaunch(layout.info), []
    for number, (size_bytes, _, name) in enumerate(layout.regions):
        space = program.variables[name].space if name else "global"
        copies.append(sample.allocate(size_bytes, functools.partial(read, number), space, name))
    variables = {region.variable: copy for region, copy in zip(layout.regions, copies) if region.variable}
    binary, names_for = Binary(program, b"", job.resources), functools.partial(ParentsNames, ask)
    report = sample.run(binary, layout.symbol, layout.shape, layout.arguments_for(copies), variables, names_for)
    return SampleResult(str(report), report.line) if report else SampleResult("", None)


def main() -> None:
    replies = reply_pipe()

    def ask(question: BytesWanted | NameWanted) -> Any:
        send(replies, question)
        return pickle.load(sys.stdin.buffer)

    sampling.warm_up()
    while True:
        send(replies, run(pickle.load(sys.stdin.buffer), ask))


if __name__ == "__main__":
    main()
