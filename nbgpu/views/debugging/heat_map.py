"""Numbers as text and as colours: a strip over a block's threads, and a grid of cells that can be clicked."""

import io
import math
from typing import Any, NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.measure.debugging.values import Masked
from nbgpu.sizes import ceil_div
from nbgpu.views import markup
from nbgpu.views.markup import Html, tag

MOST_ROWS, MOST_COLUMNS = 32, 64  # Of one page.
STRONGEST = 0.5
UNKNOWN = "·"
NUMBERS = f"{markup.MONOSPACE};font-size:11px;text-align:right"
PALETTE = np.array(
    [list(bytes.fromhex(color[1:])) for color in (markup.BLUE, markup.ORANGE, markup.PURPLE, markup.RED)]
)


class Grid(NamedTuple):
    """Part of an array, laid out in rows and columns."""

    places: Array  # For each cell: its element's place in the flattened array, or -1.
    row_labels: list[str]
    column_labels: list[str]

    @property
    def page_count(self) -> int:
        return math.prod(ceil_div(size, most) for size, most in zip(self.places.shape, (MOST_ROWS, MOST_COLUMNS)))

    def page(self, number: int) -> "Grid":
        down, across = divmod(number, ceil_div(self.places.shape[1], MOST_COLUMNS))
        rows, columns = (slice(at * most, (at + 1) * most) for at, most in ((down, MOST_ROWS), (across, MOST_COLUMNS)))
        return Grid(self.places[rows, columns], self.row_labels[rows], self.column_labels[columns])


def wrapped(places: Array, width: int) -> Grid:
    """Lays out one axis in rows, each labelled with its first index."""
    padded = np.pad(places, (0, -len(places) % width), constant_values=-1).reshape(-1, width)
    return Grid(padded, [str(row * width) for row in range(len(padded))], [f"+{column}" for column in range(width)])


def stacked(places: Array, column_labels: list[str] | None = None) -> Grid:
    """The last axis goes across, and all the others down."""
    rows = [", ".join(map(str, index)) for index in np.ndindex(places.shape[:-1])]
    return Grid(places.reshape(len(rows), -1), rows, column_labels or list(map(str, range(places.shape[-1]))))


def texts(values: Masked, digits: int = 4) -> list[str]:
    """Returns each element of the flattened array."""
    data, is_masked = values.data.ravel(), np.ma.getmaskarray(values).ravel().tolist()
    items: list[Any] = (data if data.dtype.kind in "biu" else data.astype(np.float64)).tolist()

    def text(item: Any) -> str:
        if not isinstance(item, float):
            return str(item).lower()
        return format(item, ".0f" if 10 ** (digits - 1) <= abs(item) < 1e7 else f".{digits}g")

    return [UNKNOWN if masked else text(item) for item, masked in zip(items, is_masked)]


def colors(values: Masked) -> Array:
    """Returns red, green, blue and opacity for each element of the flattened array. Zero has no colour."""
    with np.errstate(invalid="ignore"):
        numbers = np.where(np.ma.getmaskarray(values), 0, values.data.astype(np.float64)).ravel()
    is_finite = np.isfinite(numbers)
    strengths = np.abs(numbers, where=is_finite, out=np.zeros(len(numbers)))
    strengths = np.where(is_finite, strengths / (strengths.max(initial=0) or 1), 1) * STRONGEST
    kinds = np.select([np.isnan(numbers), ~is_finite, numbers < 0], [3, 2, 1], 0)
    return np.column_stack([PALETTE[kinds], np.round(255 * strengths)]).astype(np.uint8)


def background(color: Array) -> str:
    return f"background:#{color.tobytes().hex()}" if color[3] else ""


def strip(values: Masked, description: str) -> Html:
    """Returns a picture with a column for each thread."""
    from PIL import Image

    pixels, file = colors(values), io.BytesIO()
    pixels[:, 3] = np.minimum(2 * pixels[:, 3].astype(int), 255)  # No text lies over it.
    Image.fromarray(pixels[None]).save(file, "png")
    style = f"width:128px;min-width:128px;height:11px;margin:0;image-rendering:pixelated;border:{markup.RULE}"
    return tag("img", src=markup.data_uri(file.getvalue()), alt=description, style=style)


def table(values: Masked, grid: Grid, command: str, marked: int = -1) -> Html:
    """A click on a cell sends `command` and the element's place. The page may have thousands, so each is kept short."""
    is_shown, flat = grid.places >= 0, values.ravel()
    words = iter(texts(flat[grid.places[is_shown]], 3 if grid.places.shape[1] > 8 else 6))
    paints, label = colors(values), f"color:{markup.GREY};font-weight:normal;padding:0 4px"
    rows = [
        tag("tr", tag("th"), *(tag("th", text, style=label) for text in grid.column_labels), style="background:none")
    ]
    for text, places in zip(grid.row_labels, grid.places.tolist()):
        cells = "".join(
            f'<td data-at={place} style="padding:0 4px;{background(paints[place])}'
            f'{f";outline:2px solid {markup.GREEN}" * (place == marked)}">{next(words)}</td>'
            for place in places
            if place >= 0
        )
        rows.append(tag("tr", tag("th", text, style=label), Html(cells), style="background:none"))
    style = f"{markup.TABLE};margin:0;color:inherit;cursor:pointer;{NUMBERS}"
    return tag("div", tag("table", *rows, style=style, data_command=command), style="overflow-x:auto")
