"""The HTML of the debugger: the source, the variables of a warp, and one variable's heat map."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from nbgpu.compiler.source import Source
from nbgpu.dtypes import Array
from nbgpu.measure.debugging.cursor import Cursor
from nbgpu.measure.debugging.moments import TENSOR_MEMORY
from nbgpu.sizes import WARP_SIZE
from nbgpu.views import listing, markup
from nbgpu.views.debugging import heat_map
from nbgpu.views.debugging.heat_map import Grid
from nbgpu.views.debugging.parts import Part, parts_of, words_of
from nbgpu.views.markup import Cell, Html, tag

SOURCE_LINES = 17
MOST_ELEMENTS_LISTED = 4  # Of an array, as rows of the table.
# Sends what was clicked to Python, through the widget's hidden box. The time makes each click a change.
SEND_CLICK = (
    "const command = event.target.closest('[data-command]')?.dataset.command;"
    "const box = this.closest('.nbgpu-debugger')?.querySelector('.nbgpu-clicks input');"
    "if (command && box && getSelection().isCollapsed) {"
    " box.value = [command, event.target.dataset.at, Date.now()].join('|');"
    " box.dispatchEvent(new Event('input', {bubbles: true})); }"
)


def clickable(*children: object) -> Html:
    return markup.panel(None, tag("div", *children, onclick=SEND_CLICK))


def status(cursor: Cursor) -> Html:
    trace, stop, moment = cursor.trace, cursor.stop, cursor.moment
    where: list[object] = [tag("b", trace.name), f", block {trace.block}"]
    if stop and moment and not cursor.is_in_mid_line:
        visit = "" if (number := cursor.visit()) is None else f" (visit {number})"
        where.append(f": {_who_has(moment.is_active)} just finished line {stop.line}{visit}")
    elif stop:
        where.append(f": in the midst of line {stop.line}")
    if moment and moment.frames[1:]:
        callers = ", ".join(f"line {frame.stop.line}" for frame in moment.frames[1:4])
        where += [", in ", markup.code(moment.frames[0].stop.function), f", called from {callers}"]
    fault = None
    if cursor.fault:
        headline = str(cursor.fault).partition("\n")[0]
        fault = markup.paragraph(
            markup.colored(type(cursor.fault).__name__, markup.RED), f": {headline}, in thread {cursor.fault.thread}"
        )
    remark = tag("div", cursor.remark, style=f"color:{markup.GREEN};white-space:pre-wrap") if cursor.remark else None
    return markup.join([markup.paragraph(*where), fault, remark])


def source_pane(cursor: Cursor) -> Html:
    """A window of lines around the current one. A click on a line runs to it."""
    stop = cursor.stop
    source = stop.source if stop else cursor.trace.replay.main_source
    marked, last = _highlighted(source), len(source.code.rstrip().split("\n"))
    # It moves a third at a time, so that a line stays under the pointer for some steps.
    middle = (stop.line if stop else 0) // (SOURCE_LINES // 3) * (SOURCE_LINES // 3) + SOURCE_LINES // 6
    first = max(min(middle - SOURCE_LINES // 2, last - SOURCE_LINES + 1), source.first_line)
    stops = {
        item.line: item.number for item in cursor.trace.replay.traced.stops if item.source is source and item.is_reached
    }
    rows, styles = [], {}
    for line in range(first, min(first + SOURCE_LINES, last + 1)):
        if is_current := stop is not None and stop.covers(line):
            styles[line - first] = markup.tint(markup.RED if cursor.fault else markup.BLUE, 0.18)
        code = listing.clipped_cell(source.lines[line - 1], marked[line - 1])
        if line in stops:
            code = Cell(tag("div", code.content, data_command=f"line|{stops[line]}", style="cursor:pointer"))
        rows.append((listing.number_cell(f"{'▶ ' * is_current}{line}"), code))
    return tag("div", markup.table(rows, ("", source.label), "rl", styles), class_="source")


def variables_pane(cursor: Cursor) -> Html:
    """A row for each number that the innermost call has: its values in the warp's lanes, and a strip for the block."""
    if not (moment := cursor.moment) or not moment.frames:
        return Html()
    threads = np.arange(len(moment.is_active))[cursor.warp * WARP_SIZE :][:WARP_SIZE]
    if cursor.thread is not None:  # It comes first too, or it might be scrolled out of sight.
        threads = np.append(cursor.thread, threads)
    stop, variables = moment.frames[0]
    named = words_of(stop)
    rows = [
        row
        for name in sorted(variables, key=lambda name: name not in named)
        for part in parts_of(name, variables[name])
        for row in _rows(cursor, part, threads, moment.is_active, name in named)
    ]
    lanes = [tag("th", thread, style=f"padding:0 4px;{_lane_style(cursor, thread)}") for thread in threads.tolist()]
    titles = tag("th"), tag("th", "thread", style="padding:0 4px"), *lanes
    head = tag("tr", *titles, style=f"background:none;border-bottom:{markup.RULE}")
    style = f"{markup.TABLE};margin:4px 0;color:inherit;{heat_map.NUMBERS}"
    return tag(
        "div",
        tag("div", tag("table", head, *rows, style=style), style="overflow-x:auto"),
        _links("In shared memory:", moment.shared_names),
        _links("The block also holds:", [TENSOR_MEMORY] if moment.tensor_memory else []),
        class_="variables",
    )


def grid_of(cursor: Cursor, part: Part) -> tuple[Grid, str]:
    """Returns how a variable is laid out in its heat map, and a description of that."""
    places, warp = np.arange(part.values.size).reshape(part.values.shape), cursor.warp
    if part.cells.threads is None:
        grid = (
            heat_map.stacked(places)
            if places.ndim > 1
            else heat_map.wrapped(places.ravel(), min(places.size, WARP_SIZE) or 1)
        )
        if cursor.moment and part.held is cursor.moment.tensor_memory:
            return grid, "with a row for each lane"
        return grid, "in global memory" if part.held.start is None else "in shared memory"
    if (team := part.cells.team) > 1:
        number = min(warp * WARP_SIZE // team, len(places) - 1)
        return heat_map.stacked(places[number]), f"as the matrix of warp{'group' * (team > WARP_SIZE)} {number}"
    width, height, _ = cursor.trace.replay.target.shape.block_dim
    if places.ndim == 1 and height > 1:
        return heat_map.stacked(places.reshape(-1, width)), "with threadIdx.x across"
    if places.ndim == 1:
        return heat_map.wrapped(places, min(width, WARP_SIZE)), "with a row for each warp"
    own = places[warp * WARP_SIZE :][:WARP_SIZE]
    labels = [str(warp * WARP_SIZE + lane) for lane in range(len(own))]
    return heat_map.stacked(np.moveaxis(own, 0, -1), labels), f"with the threads of warp {warp} across"


def heat_map_pane(part: Part, grid: Grid, description: str, marked: int) -> Html:
    title = markup.paragraph(markup.code(part.name), f", {part.values.dtype}, {description}")
    return tag("div", title, heat_map.table(part.values, grid, f"write|{part.name}", marked), class_="heat-map")


def _links(title: str, names: list[str]) -> Html | None:
    links = [tag("span", name, data_command=f"show|{name}", style="cursor:pointer;margin-left:8px") for name in names]
    return markup.paragraph(markup.colored(title, markup.GREY), markup.code(*links)) if links else None


def _rows(cursor: Cursor, part: Part, threads: Array, is_active: Array, is_named: bool) -> Iterator[Html]:
    def row(label: str, *cells: Html) -> Html:
        style = f"text-align:left;padding:0 4px;cursor:pointer;font-weight:{'bold' if is_named else 'normal'}"
        name = tag("td", label, style=style, data_command=f"show|{part.name}")
        return tag("tr", name, *cells, style="background:none", data_command=f"write|{part.name}") + "\n"

    def whole(content: object, style: str = "", **attributes: object) -> Html:
        return tag(
            "td", content, colspan=len(threads) + 1, style=f"text-align:left;padding:0 4px;{style}", **attributes
        )

    values, count = part.values, math.prod(part.values.shape[1:])
    if part.cells.threads is None or part.cells.team > 1 or count > MOST_ELEMENTS_LISTED:
        shape = " by ".join(map(str, values.shape[part.cells.threads is not None :]))
        yield row(
            part.name,
            whole(f"{values.dtype}, {shape}", f"color:{markup.GREY};cursor:pointer", data_command=f"show|{part.name}"),
        )
        return
    for index in range(count):
        column = values.reshape(len(values), -1)[:, index]
        known, label, arrays = column.compressed(), part.label(index), cursor.trace.replay.arrays
        if not (column.mask & is_active).any() and known.tobytes() == known[:1].tobytes() * len(known):
            first = min([*threads.tolist(), int(np.argmax(is_active))], key=lambda thread: not is_active[thread])
            if (text := part.words(column[first:][:1], arrays, 7)[0]) != part.own_start:
                yield row(label, whole(text, "cursor:pointer", data_at=first * count + index))
            continue
        paints = heat_map.colors(column)
        cells = []
        for thread, text in zip(threads.tolist(), part.words(column[threads], arrays)):
            style = f"padding:0 4px;cursor:pointer;{heat_map.background(paints[thread])};{_lane_style(cursor, thread)}"
            cells.append(tag("td", text, data_at=thread * count + index, style=style))
        yield row(
            label,
            tag("td", heat_map.strip(column, f"{label} over the block"), style="padding:0 4px;line-height:0"),
            *cells,
        )


def _who_has(is_active: Array) -> str:
    count, total = int(is_active.sum()), len(is_active)
    if count < total:
        return f"{count} of {total} threads {'has' if count == 1 else 'have'}"
    return "its thread has" if total == 1 else f"all {total} threads have"


def _lane_style(cursor: Cursor, thread: int) -> str:
    is_idle = cursor.moment is not None and not cursor.moment.is_active[thread]
    return (
        f"outline:2px solid {markup.GREEN};outline-offset:-2px" if thread == cursor.thread else "opacity:0.45" * is_idle
    )


@functools.lru_cache(maxsize=8)
def _highlighted(source: Source) -> list[Html]:
    return listing.highlight(source.code)
