"""Draws what one block does to one array in one phase: who touches what, and what one warp's request costs."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.measure.profiling.costs import ABSENT, Banking
from nbgpu.measure.profiling.maps import ArrayMap, describe_cost
from nbgpu.sizes import BANK_COUNT, SECTOR_BYTES, WARP_SIZE, WORD_BYTES, ceil_div
from nbgpu.views import markup, plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_CELLS = 64  # Along each side.
MOST_LABELLED_COLUMNS, MOST_LABELLED_ROWS = 40, 20
MARGIN = 2  # Untouched rows and columns, to show where the touched ones end.
UNTOUCHED = (0.5, 0.5, 0.5, 0.15)
OUTLINE = "#ff8c1a"
LABEL_POINTS = 8.25  # 11 pixels.
DIGIT_INCHES, ROW_INCHES, UNLABELLED_INCHES = 0.074, 0.17, 0.11  # What a label's digit, its row and a bare cell take.
WASTED = (0.88, 0.27, 0.24, 0.25)
Window = tuple[Array, Array, int]  # The rows and the columns to show, and the length of a row.


def draw(array: ArrayMap, touches: Array, thread_count: int) -> tuple[bytes, bytes | None]:
    """Returns a picture of the elements, and one of the costliest request. Each is as large as its labels need."""
    elements, threads = array.elements_of(touches)
    rows, columns, row_length = window = _window(array, elements)
    worst = _costliest_request(array, touches)
    is_labelled = _is_labelled(rows, columns)
    cell = (_label_inches(str(threads.max())), ROW_INCHES) if is_labelled else (UNLABELLED_INCHES, UNLABELLED_INCHES)
    with _grid(len(columns) * cell[0], max(len(rows), 4) * cell[1]) as (figure, axes):
        _draw_elements(axes, array, window, elements, threads, thread_count)
        _outline(axes, *np.divmod(array.elements_of(worst)[0], row_length), rows, columns)
        first = plots.png(figure, tight=True)
    if not len(worst):
        return first, None
    depth, width = max(int(array.requests[worst[0]["request"]]["cost"]), 4), int(worst["width"][0])
    lanes_across = BANK_COUNT // max(width // WORD_BYTES, 1) if array.space == "shared" else SECTOR_BYTES // width
    is_broadcast = len(np.unique(worst["byte"])) < len(worst)
    with _grid(lanes_across * _label_inches("31" + "+" * is_broadcast), depth * ROW_INCHES) as (figure, axes):
        (_draw_banks if array.space == "shared" else _draw_sectors)(axes, array, worst, thread_count)
        axes.set_ylim(depth, 0)
        return first, plots.png(figure, tight=True)


@contextlib.contextmanager
def _grid(width: float, height: float) -> Iterator[tuple["Figure", "Axes"]]:
    """Gives axes of just this size, in inches. Their title and ticks lie outside the figure."""
    with plots.figure(max(width, 2.6), height) as figure:
        figure.set_layout_engine("none")
        yield figure, figure.add_axes((0, 0, 1, 1))


def _label_inches(text: str) -> float:
    return DIGIT_INCHES * (max(len(text), 2) + 0.35)


def _is_labelled(rows: Array, columns: Array) -> bool:
    return len(columns) <= MOST_LABELLED_COLUMNS and len(rows) <= MOST_LABELLED_ROWS


def _colors(threads: Array, thread_count: int) -> Any:
    import matplotlib

    # Its ends are too dark and too light for one theme or the other.
    return matplotlib.colormaps["viridis"](0.2 + 0.72 * threads / max(thread_count - 1, 1))


def _label(axes: "Axes", x: float, y: float, text: str, thread: int, thread_count: int) -> None:
    color = "black" if thread > 0.55 * thread_count else "white"
    axes.text(x, y, text, ha="center", va="center", fontsize=LABEL_POINTS, color=color, in_layout=False)


def _window(array: ArrayMap, elements: Array) -> Window:
    """A flat array is cut into rows of 32."""
    count = math.prod(array.shape)
    row_length = array.shape[-1] if len(array.shape) > 1 else min(count, WARP_SIZE)

    def around(places: Array, size: int, margin: int) -> Array:
        places = np.unique(places)
        if size <= MOST_LABELLED_COLUMNS and margin == MARGIN:
            return np.arange(size)
        padded = np.union1d(places, np.r_[places[0] - margin : places[0], places[-1] : places[-1] + margin + 1])
        return padded[(padded >= 0) & (padded < size)][:MOST_CELLS]

    rows = around(elements // row_length, ceil_div(count, row_length), MARGIN if len(array.shape) > 1 else 1)
    return rows, around(elements % row_length, row_length, MARGIN), row_length


def _draw_elements(
    axes: "Axes", array: ArrayMap, window: Window, elements: Array, threads: Array, thread_count: int
) -> None:
    rows, columns, row_length = window
    pairs = np.unique(elements * thread_count + threads)
    touched, firsts, sharer_counts = np.unique(pairs // thread_count, return_index=True, return_counts=True)
    wanted = rows[:, None] * row_length + columns
    places = np.minimum(np.searchsorted(touched, wanted), len(touched) - 1)
    is_touched, lowest, sharers = touched[places] == wanted, pairs[firsts[places]] % thread_count, sharer_counts[places]
    pixels = np.where(is_touched[..., None], _colors(lowest, thread_count), UNTOUCHED)
    pixels[wanted >= math.prod(array.shape)] = 0
    edges = np.where(pixels[..., 3:] > 0, (0.5, 0.5, 0.5, 0.3), 0).reshape(-1, 4)
    axes.pcolormesh(pixels, edgecolors=edges, linewidth=0.2, antialiased=True)
    is_labelled = _is_labelled(rows, columns)
    for row, column in np.argwhere(is_touched) if is_labelled else ():
        _label(axes, column + 0.5, row + 0.5, str(lowest[row, column]), lowest[row, column], thread_count)
    shared_rows, shared_columns = np.nonzero(is_touched & (sharers > 1))
    axes.plot(shared_columns + 0.86, shared_rows + 0.14, "o", color="white", markersize=2, markeredgewidth=0)
    is_flat = len(array.shape) == 1
    _ticks(axes.xaxis, [f"{'+' * is_flat}{column}" for column in columns])
    _ticks(axes.yaxis, [str(row * row_length if is_flat else row) for row in rows])
    axes.set(xlabel="" if is_flat else "column", ylabel="element" if is_flat else "row")
    axes.set(xlim=(0, len(columns)), ylim=(max(len(rows), 4), 0))
    axes.spines[:].set_visible(False)
    title = "The thread that touches each element"
    title += "\n(a dot: others do too)" if len(shared_rows) else ""
    title += f"; {is_touched.sum():,} of {len(touched):,} shown" if is_touched.sum() < len(touched) else ""
    axes.set_title(title, loc="left")
    if not is_labelled:
        _color_key(axes, thread_count)


def _outline(axes: "Axes", at_rows: Array, at_columns: Array, rows: Array, columns: Array) -> None:
    is_inside = np.zeros((len(rows) + 2, len(columns) + 2), bool)
    is_shown = np.isin(at_rows, rows) & np.isin(at_columns, columns)
    is_inside[np.searchsorted(rows, at_rows[is_shown]) + 1, np.searchsorted(columns, at_columns[is_shown]) + 1] = True
    y, x = np.nonzero(is_inside[1:] != is_inside[:-1])
    axes.hlines(y, x - 1, x, OUTLINE, linewidth=1.2, clip_on=False)
    y, x = np.nonzero(is_inside[:, 1:] != is_inside[:, :-1])
    axes.vlines(x, y - 1, y, OUTLINE, linewidth=1.2, clip_on=False)


def _color_key(axes: "Axes", thread_count: int) -> None:
    key = axes.inset_axes((1.02, 0, 0.025, 1))
    key.imshow(_colors(np.arange(thread_count)[:, None], thread_count), aspect="auto")
    key.set(xticks=[], yticks=[0, thread_count - 1])
    key.set_ylabel("thread", labelpad=-12)
    key.yaxis.tick_right()
    key.yaxis.set_label_position("right")
    key.spines[:].set_visible(False)


def _ticks(axis: Any, labels: Sequence[str]) -> None:
    step = ceil_div(len(labels), 8)
    axis.set_ticks(np.arange(0, len(labels), step) + 0.5, labels[::step], fontsize=LABEL_POINTS)
    axis.set_tick_params(length=0)


def _costliest_request(array: ArrayMap, touches: Array) -> Array:
    touches = touches[touches["request"] >= 0]
    if not len(touches):
        return touches
    requests = array.requests[touches["request"]]
    chosen = touches["request"][np.argmax((requests["cost"] - requests["ideal"]) * 64 + requests["cost"])]
    return touches[touches["request"] == chosen]


def _draw_sectors(axes: "Axes", array: ArrayMap, touches: Array, thread_count: int) -> None:
    sectors, rows = np.unique(touches["sector"], return_inverse=True)
    background = np.full((len(sectors), 1, 4), WASTED)
    axes.pcolormesh([0, SECTOR_BYTES], np.arange(len(sectors) + 1), background, edgecolors=UNTOUCHED, linewidth=0.4)
    _draw_lanes(axes, touches, touches["byte"] % SECTOR_BYTES, rows, touches["width"], thread_count)
    _ticks(axes.yaxis, [str(sector) for sector in sectors])
    is_full = len(np.unique(touches["byte"])) * touches["width"][0] == len(sectors) * SECTOR_BYTES
    axes.set(xticks=range(0, SECTOR_BYTES + 1, 8), xlim=(0, SECTOR_BYTES))
    axes.set(ylabel="sector", xlabel="byte" + " (red: moved, but not wanted)" * (not is_full))
    cost, ideal, *_ = array.requests[touches["request"][0]].tolist()
    _headline(axes, touches, describe_cost("global", cost, ideal), cost > ideal)


def _draw_banks(axes: "Axes", array: ArrayMap, touches: Array, thread_count: int) -> None:
    cost, ideal, shares, pairs = array.requests[touches["request"][0]].tolist()
    banking, lanes = Banking(int(touches["width"][0]), shares, pairs), touches["thread"] % WARP_SIZE
    offsets = np.full(WARP_SIZE, ABSENT)
    offsets[lanes] = touches["byte"]
    background = np.full((cost, BANK_COUNT, 4), WASTED if cost > ideal else UNTOUCHED)
    background[:ideal] = UNTOUCHED
    axes.pcolormesh(background, edgecolors=UNTOUCHED, linewidth=0.2, antialiased=True)
    widths = np.maximum(touches["width"] // WORD_BYTES, 1)
    _draw_lanes(axes, touches, touches["bank"], banking.pass_of_each_lane(offsets)[lanes], widths, thread_count)
    _ticks(axes.xaxis, [str(bank) for bank in range(BANK_COUNT)])
    _ticks(axes.yaxis, [str(number + 1) for number in range(cost)])
    axes.set(xlabel="bank", ylabel="pass")
    verdict = f"a {cost / ideal:.3g}-way conflict, {cost} passes" if cost > ideal else "no bank conflicts"
    _headline(axes, touches, verdict, cost > ideal)


def _draw_lanes(axes: "Axes", touches: Array, starts: Array, rows: Array, widths: Array, thread_count: int) -> None:
    _, firsts, sharer_counts = np.unique(rows * 64 + starts, return_index=True, return_counts=True)
    threads = touches["thread"][firsts]
    colors = _colors(threads, thread_count)
    axes.barh(rows[firsts] + 0.5, widths[firsts], 1, starts[firsts], color=colors, edgecolor="white", linewidth=0.3)
    for first, thread, sharers in zip(firsts, threads, sharer_counts.tolist()):
        text = f"{thread % WARP_SIZE}{'+' * (sharers > 1)}"
        _label(axes, starts[first] + widths[first] / 2, rows[first] + 0.5, text, thread, thread_count)


def _headline(axes: "Axes", touches: Array, verdict: str, is_bad: bool) -> None:
    subject = f"The lanes of warp {touches['thread'][0] // WARP_SIZE} (outlined) on line {touches['line'][0]}"
    axes.set_title(f"{subject}:\n{verdict}", loc="left", color=markup.RED if is_bad else markup.GREEN)
    axes.tick_params(labelsize=LABEL_POINTS, length=0)
    axes.spines[:].set_visible(False)
