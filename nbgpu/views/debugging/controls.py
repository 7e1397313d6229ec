"""The debugger's buttons and boxes."""

import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nbgpu.errors import ArgumentError, Error
from nbgpu.measure.debugging.cursor import Cursor
from nbgpu.measure.debugging.moments import Moment
from nbgpu.measure.debugging.replay import if_quick
from nbgpu.measure.debugging.trace import Trace
from nbgpu.sizes import warps_for
from nbgpu.views import markup
from nbgpu.views.debugging import panes
from nbgpu.views.debugging.parts import Part, assigned_by, part_names, words_of
from nbgpu.views.markup import Html

STEPS_TO_LOOK_FOR_A_FAULT, MOST_THREADS_TO_LOOK = 1 << 20, 1 << 16  # Beyond these it waits for the button.
ELEMENT = re.compile(r"\s*([\w.]+)\s*((?:[][(),\s]|-?\d)*)")
SEARCHES = {
    "First NaN": ("first_nan", "makes no NaN"),
    "First infinity": ("first_infinity", "makes no infinity"),
    "Fault": ("fault", "has no fault"),
}
HINT = "Click a line to run to it, a name to see it whole, or a value to go back to the write that made it."


class Debugger:
    """Owns the cursor and the widgets."""

    def __init__(self, trace: Trace, shown: str | None) -> None:
        import ipywidgets

        subject = trace.replay.target
        self._cursor, self._wanted, self._marked = _opened(trace), shown, -1
        self._is_drawing = False

        def box(description: str, action: Callable[[str], None], width: int, **options: Any) -> Any:
            text = ipywidgets.Text(description=description, continuous_update=False, **_sized(width), **options)
            text.observe(lambda change: self._act(action, change.new), "value")
            return text

        def button(description: str, tooltip: str, action: Callable[[], None]) -> Any:
            made = ipywidgets.Button(description=description, tooltip=tooltip, layout={"width": "auto"})
            made.on_click(lambda _: self._act(action))
            return made

        def menu(description: str, action: Callable[[Any], None], width: int, **options: Any) -> Any:
            made = ipywidgets.Dropdown(description=description, **_sized(width), **options)
            made.observe(lambda change: self._act(action, change.new), "value")
            return made

        cursor, warps = self._cursor, range(warps_for(subject.threads_per_block))
        self._line = ipywidgets.Text(description="line", placeholder="number or text", **_sized(160))
        self._block, self._warp = box("block", self._choose_block, 150), menu("warp", cursor.follow, 110, options=warps)
        self._shown, self._page = menu("show", self._show, 200), menu("page", lambda _: None, 110)
        self._element = box("who wrote", self._find_write, 230, placeholder="such as output[3, 5]")
        self._clicks = ipywidgets.Text(layout={"display": "none"}).add_class("nbgpu-clicks")
        self._clicks.observe(lambda change: self._act(self._click, change.new), "value")
        self._top, self._bottom = ipywidgets.HTML(), ipywidgets.HTML()
        moves = [
            button("Start", "Go to the first line", cursor.restart),
            button(
                "◀ Back into", "Go to the line before, in a call too", functools.partial(cursor.advance, -1, into=True)
            ),
            button("◀ Back", "Go to the line before", functools.partial(cursor.advance, -1)),
            button("Step ▶", "Go to the next line, over any calls", functools.partial(cursor.advance, 1)),
            button("Into", "Go to the next line, in a call too", functools.partial(cursor.advance, 1, into=True)),
            self._line,
            button("◀ Run back", "Go to that line's pass before", functools.partial(self._run, -1)),
            button("Run ▶", "Go to that line's next pass", functools.partial(self._run, 1)),
        ]
        searches = [
            self._block,
            self._warp,
            *(
                button(name, "Search all blocks", functools.partial(self._search, *item))
                for name, item in SEARCHES.items()
            ),
            self._element,
        ]
        rows = [
            ipywidgets.HBox(row, layout={"flex_flow": "row wrap"})
            for row in (moves, searches, [self._shown, self._page])
        ]
        hint = ipywidgets.HTML(markup.panel(None, markup.note(HINT)))
        parts = [rows[0], rows[1], self._top, rows[2], self._bottom, hint, self._clicks]
        self.widget = ipywidgets.VBox(parts).add_class("nbgpu-debugger")
        self._draw()
        if shown is not None and shown not in (chosen := self._shown.value or "", chosen.partition(".")[0]):
            names = ", ".join(self._shown.options)
            raise ArgumentError(f"{trace.name} has no variable `{shown}` there\n  The variables there are: {names}.")

    def static(self) -> Html:
        return markup.join(self._panes)

    def _act(self, action: Callable[..., None], *args: Any) -> None:
        if self._is_drawing:
            return
        try:
            self._marked = -1
            action(*args)
        except Error as error:
            self._cursor.remark = str(error)
        except KeyboardInterrupt:
            self._cursor.remark = "That was interrupted."
        self._draw()

    def _draw(self) -> None:
        cursor, self._is_drawing = self._cursor, True
        try:
            self._block.value, self._warp.value = ", ".join(map(str, cursor.trace.block)), cursor.warp
            self._element.value = ""  # Or the same text could not be entered again.
            top = markup.join([panes.status(cursor), panes.source_pane(cursor), panes.variables_pane(cursor)])
            self._panes = top, self._heat_map()
            self._top.value, self._bottom.value = map(panes.clickable, self._panes)
        finally:
            self._is_drawing = False

    def _heat_map(self) -> Html:
        cursor = self._cursor
        names = part_names(cursor.moment) if cursor.moment else []
        part = self._shown_part(cursor.moment, names) if cursor.moment else None
        self._shown.options, self._shown.value = names, part.name if part else None
        self._page.layout.display = "none"
        if not part or not part.values.size:
            return Html()
        grid, description = panes.grid_of(cursor, part)
        pages, page = range(grid.page_count), min(self._page.value or 0, grid.page_count - 1)
        if self._marked >= 0:
            page = next((number for number in pages if self._marked in grid.page(number).places), page)
        self._page.options, self._page.value, self._page.layout.display = pages, page, None if pages[1:] else "none"
        return panes.heat_map_pane(part, grid.page(page), description, self._marked)

    def _shown_part(self, moment: Moment, names: list[str]) -> Part | None:
        """Unless the user's choice is in scope, it is what the line assigns, or else the data that it names.

        Floats and arrays are more likely to be data than a lone integer is.
        """

        def called(word: str | None) -> Iterator[Part]:
            alike = (name for name in names if word in (name, name.partition(".")[0], re.split(r"\W", name)[0]))
            return filter(None, (Part.find(moment, name) for name in alike))

        def rank(part: Part) -> tuple[bool, bool]:
            is_assigned = stop is not None and re.split(r"\W", part.name)[0] == assigned_by(stop)
            return is_assigned, part.values.dtype.kind not in "iub" or part.values.ndim > 1

        stop = self._cursor.stop
        on_line = (part for word in (words_of(stop) if stop else ()) for part in called(word) if not part.is_pointer)
        return next(called(self._wanted), None) or max(on_line, key=rank, default=None)

    def _show(self, name: str) -> None:
        self._wanted = name

    def _choose_block(self, text: str) -> None:
        """It opens at the same pass through the same line."""
        cursor, numbers = self._cursor, re.findall(r"[^\s,()[\]]+", text)
        block = tuple(int(item) if item.isdecimal() else item for item in numbers)
        cursor.open(cursor.trace.at(block=block), cursor.current_pass())

    def _run(self, direction: int) -> None:
        """With no line given, it goes to another pass through the current one."""
        cursor, text = self._cursor, self._line.value.strip()
        if stops := cursor.trace.stops_on(text) if text else cursor.stop and cursor.stops_like(cursor.stop):
            cursor.run_to(stops, direction)

    def _search(self, name: str, otherwise: str) -> None:
        cursor = self._cursor
        if found := getattr(cursor.trace, name):
            cursor.open(cursor.trace.at(found))
        else:
            cursor.remark = f"The launch {otherwise}."

    def _find_write(self, text: str) -> None:
        if not (match := ELEMENT.fullmatch(text)):
            raise ArgumentError("Name an element, such as output[3, 5].")
        cursor = self._cursor
        writes = cursor.trace.writes(match[1], tuple(map(int, re.findall(r"-?\d+", match[2]))) or 0)
        if not writes:
            cursor.remark = f"Nothing writes {writes.label}."
            return
        cursor.open(cursor.trace.at(writes[-1]))
        cursor.remark += f" That is the last of {len(writes):,} writes." * (len(writes) > 1)

    def _click(self, message: str) -> None:
        cursor, (verb, subject, place, _) = self._cursor, message.split("|")
        if verb == "line":
            stops, before = cursor.stops_like(cursor.trace.replay.traced.stops[int(subject)]), cursor.step
            cursor.run_to(stops, 1)
            if cursor.step == before and cursor.stop not in stops:
                cursor.run_to(stops, -1)
        elif verb == "show":
            self._show(subject)
        elif place and cursor.moment and (part := Part.find(cursor.moment, subject)) and int(place) < part.values.size:
            cells, at = part.cells, np.unravel_index(int(place), part.values.shape)
            thread = None if cells.threads is None else int(cells.threads[at])
            cursor.go_to_write(part.label(int(place)), part.held, thread, int(cells.offsets[at]), cells.dtype.itemsize)
            if thread is None or part.values.ndim > 1:
                self._wanted, self._marked = subject, int(place)


def _opened(trace: Trace) -> Cursor:
    """A small launch is checked at once, and opens at its fault if that is in the chosen block."""
    subject, fault = trace.replay.target, None
    if trace.start is None and math.prod(subject.shape.grid_dim) * subject.threads_per_block <= MOST_THREADS_TO_LOOK:
        with if_quick(STEPS_TO_LOOK_FOR_A_FAULT):
            fault = trace.fault
    if fault and fault.block == trace.block:
        return Cursor(trace.at(fault))
    cursor = Cursor(trace)
    cursor.remark = (
        f"Another block has a fault ({type(fault).__name__}): press Fault to go there." if fault else cursor.remark
    )
    return cursor


def _sized(width: int) -> dict[str, Any]:
    return {"layout": {"width": f"{width}px"}, "style": {"description_width": "initial"}}
