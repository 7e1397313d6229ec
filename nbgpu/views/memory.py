"""The displays of a memory map: pictures of its first phases, and a widget that reaches all of them."""

import functools
from typing import Any

import numpy as np

from nbgpu.errors import ArgumentError, entry_point
from nbgpu.measure.profiling import entry
from nbgpu.measure.profiling.maps import VERBS, MemoryMap
from nbgpu.runtime.kernel import Kernel
from nbgpu.views import listing, live, markup, memory_pictures
from nbgpu.views.markup import Html
from nbgpu.views.registry import displays

MOST_PICTURES = 6
EVERY_ARRAY = "all arrays"


@displays(MemoryMap)
def show_memory_map(recorded: MemoryMap) -> Html:
    """A loop does much the same in each pass, so only the first phase of each line is drawn."""
    firsts = set()
    for name, array in recorded.arrays.items():
        for verb in VERBS:
            touches = array.select(verb=verb)
            phases = touches["phase"][np.unique(touches["line"], return_index=True)[1]]
            firsts |= {(phase, name, verb) for phase in phases.tolist()}
    keys = (key for phase in sorted({phase for phase, *_ in firsts}) for key in _pictures_of(recorded, phase))
    shown = [key for key in keys if key in firsts][:MOST_PICTURES]
    is_all = len(shown) == sum(
        len(np.unique(array.select(verb=verb)["phase"])) for array in recorded.arrays.values() for verb in VERBS
    )
    return markup.panel(
        recorded.title,
        *(_picture(recorded, *key) for key in shown),
        None if shown else markup.note("It touches no global or shared memory."),
        None if is_all else markup.note("There is more: ", markup.code("nbgpu.views.memory_map"), " shows each phase."),
        markup.note(recorded.note) if recorded.note else None,
    )


@entry_point
def memory_map(subject: MemoryMap | Kernel, /, *args: Any, **named: Any) -> live.View:
    """Shows a memory map, with a slider over its phases. It takes a map, or the arguments of `nbgpu.memory_map`."""
    import ipywidgets

    if isinstance(subject, MemoryMap) and (args or named):
        raise ArgumentError(
            f"this map holds only block {subject.block} of one launch, so memory_map takes nothing else with it\n"
            f"  For another block, pass the launch again: memory_map({subject.kernel}, ..., block=3)."
        )
    recorded = subject if isinstance(subject, MemoryMap) else entry.memory_map(subject, *args, **named)
    phase = ipywidgets.IntSlider(max=recorded.phase_count - 1, description="phase", continuous_update=False)
    phase.disabled = recorded.phase_count == 1
    array, page = ipywidgets.Dropdown(options=[EVERY_ARRAY, *recorded.arrays], description="array"), ipywidgets.HTML()
    picture = functools.lru_cache(maxsize=64)(functools.partial(_picture, recorded))

    def update(*_: object) -> None:
        keys = [key for key in _pictures_of(recorded, phase.value) if array.value in (EVERY_ARRAY, key[1])]
        subject = "any array" if array.value == EVERY_ARRAY else array.value
        pictures = [picture(*key) for key in keys] or [markup.note(f"No thread touches {subject} in this phase.")]
        page.value = markup.panel(recorded.title, *pictures, markup.note(recorded.note) if recorded.note else None)

    for control in (phase, array):
        control.observe(update, "value")
    update()
    widget = ipywidgets.VBox([ipywidgets.HBox([phase, array]), page])
    return live.View(widget, lambda: show_memory_map(recorded), repr(recorded))


def _pictures_of(recorded: MemoryMap, phase: int) -> list[tuple[int, str, str]]:
    """Returns the key of each picture that a phase has: the phase, the array and the verb."""
    return list(dict.fromkeys((phase, item.array, item.verb) for item in recorded.activities(phase)))


def _picture(recorded: MemoryMap, phase: int, name: str, verb: str) -> Html:
    array = recorded.arrays[name]
    touches = array.select(phase, verb)
    heading = f"Phase {phase}: the block {verb} " if recorded.phase_count > 1 else f"The block {verb} "
    lines = [
        [listing.number_cell(line), listing.code_cell(listing.highlight(recorded.source[line])[0])]
        for line in np.unique(touches["line"]).tolist()
        if line
    ]
    elements, request = memory_pictures.draw(array, touches, int(np.prod(recorded.block_dim)))
    pictures = [(elements, heading + name), (request, "Its costliest request")]
    return markup.tag(
        "div",
        markup.paragraph(heading, markup.tag("b", name), f", in {array.space} memory"),
        markup.table(lines[:MOST_PICTURES], align="rl"),
        markup.tag(
            "div",
            *(markup.scrolling_image(png, description) for png, description in pictures if png),
            style="display:flex;flex-wrap:wrap;align-items:flex-start;column-gap:16px",
        ),
        style=f"border-top:{markup.RULE};margin-top:6px",
    )
