"""What follows a fault's report in a notebook: the variables that its line names."""

from collections.abc import Iterator

from nbgpu.errors import Error, KernelFault
from nbgpu.measure.debugging import postmortem
from nbgpu.measure.debugging.replay import if_quick
from nbgpu.views import markup
from nbgpu.views.debugging.parts import parts_of, words_of
from nbgpu.views.markup import Html

MOST_STEPS = 1 << 23  # In warp instructions, since the user has not asked to wait for this.
MOST_ELEMENTS = 8


def fault_pane(fault: KernelFault) -> Html:
    rows: list[tuple[Html, Html]] = []
    try:
        with if_quick(MOST_STEPS):
            rows = list(_rows(fault))
    except Error:  # Such as a kernel that the simulator cannot run.
        return Html()
    how = "nbgpu.debug()" if fault.reopen else f"nbgpu.debug(kernel, ..., block={fault.block})"
    return markup.panel(
        None,
        markup.paragraph(f"In thread {fault.thread} of block {fault.block}:") if rows else None,
        markup.table(rows, align="rl") if rows else None,
        markup.note("To open the debugger there, run ", markup.code(how), " in the next cell."),
    )


def _rows(fault: KernelFault) -> Iterator[tuple[Html, Html]]:
    trace = fault.reopen and fault.reopen(fault)
    if not trace or not (at_fault := postmortem.moment_of(trace.timeline, fault)):
        return
    variables = postmortem.variables_of(at_fault)
    named = dict.fromkeys(
        word for frame in at_fault.moment.frames for word in words_of(frame.stop) if word in variables
    )
    for part in (part for name in named for part in parts_of(name, variables[name])):
        own = part.values[at_fault.thread // part.cells.team :][:1]
        words = part.words(own.ravel()[:MOST_ELEMENTS], trace.replay.arrays, 7) + ["..."] * (own.size > MOST_ELEMENTS)
        if words != [part.own_start] and own.count():
            yield markup.code(part.name), markup.code(words[0] if own.ndim == 1 else f"{{{', '.join(words)}}}")
