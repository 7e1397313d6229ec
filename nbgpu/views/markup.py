"""HTML that reads well in any front end and any theme.

Styles are inline, since an untrusted notebook loses its `<style>` elements. Text takes the page's colour, backgrounds
are translucent, and the colours below have the same contrast with white as with black. Any `str` is escaped wherever
it is used; only an `Html` is taken as markup.
"""

import base64
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from markupsafe import Markup

Html = Markup
COLORS = ("#2f7de1", "#c2680a", "#2e8b57", "#e0443e", "#9a5fd6", "#128a96", "#7d7d7d")
BLUE, ORANGE, GREEN, RED, PURPLE, TEAL, GREY = COLORS
MONOSPACE = "font-family:Menlo,Consolas,monospace;font-size:12px;white-space:pre"
RULE = "1px solid rgba(125,125,125,0.35)"
TABLE = "border-collapse:collapse;table-layout:auto;width:auto"  # Front ends have other defaults.
ALIGNMENTS = {"l": "left", "r": "right", "c": "center"}


class Cell(NamedTuple):
    """A table's cell that has a style or a tooltip of its own."""

    content: object
    style: str = ""
    title: str = ""


def tag(name: str, *children: object, **attributes: object) -> Html:
    """Returns an element. Empty attributes are left out; `class_` and `data_line` stand for `class` and `data-line`."""
    written = Html().join(
        Html(' {}="{}"').format(key.rstrip("_").replace("_", "-"), value)
        for key, value in attributes.items()
        if value not in ("", None)
    )
    closing = Html() if name in ("img", "br") else Html("</{}>").format(name)
    return Html("<{}{}>{}{}").format(name, written, join(children), closing)


def join(parts: Iterable[object], separator: str = "") -> Html:
    return Html.escape(separator).join(Html.escape(part) for part in parts if part is not None)


def panel(title: object, *children: object) -> Html:
    """Returns the outermost element of a display. Its classes keep MathJax from typesetting the user's dollar signs."""
    heading = tag("div", tag("b", title), style="margin-bottom:4px") if title else None
    return tag("div", heading, *children, class_="nbgpu tex2jax_ignore mathjax_ignore", style="line-height:1.4")


def paragraph(*children: object) -> Html:
    return tag("div", *children, style="margin:4px 0")


def note(*children: object) -> Html:
    """Returns a paragraph of lesser weight."""
    return tag("div", *children, style=f"margin:4px 0;color:{GREY}")


def colored(text: object, color: str) -> Html:
    return tag("span", text, style=f"color:{color}")


def code(*children: object) -> Html:
    return tag("code", *children, style=f"{MONOSPACE};white-space:pre-wrap;background:none;border:0;color:inherit")


def tint(color: str, strength: float = 0.2) -> str:
    """Returns the style of a translucent background. Text stays legible up to a `strength` of about 0.5."""
    red, green, blue = bytes.fromhex(color[1:])
    return f"background-color:rgba({red},{green},{blue},{strength:.2f})"


def bar(fraction: float, color: str = BLUE, width: int = 80) -> Html:
    """Returns a bar that is filled to `fraction` of `width` pixels. Give the number too: some sites drop all styles."""
    filled = round(width * min(max(0.0, fraction), 1.0))
    inside = tag("span", style=f"display:block;height:8px;width:{filled}px;background-color:{color}")
    return tag("span", inside, style=f"display:inline-block;width:{width}px;{tint(GREY)}")


def data_uri(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def image(png: bytes, description: str, max_width: str = "100%") -> Html:
    """Embeds a picture from `plots.png`, which has two pixels for each one on the page."""
    width = int.from_bytes(png[16:20]) // 2
    return tag("img", src=data_uri(png), alt=description, width=width, style=f"max-width:{max_width}")


def scrolling_image(png: bytes, description: str) -> Html:
    """The same, but on a narrow page it scrolls sideways, so that its labels keep their size."""
    return tag("div", image(png, description, max_width="none"), style="max-width:100%;overflow-x:auto")


def table(
    rows: Iterable[Sequence[object]],
    header: Sequence[object] = (),
    align: str = "",
    row_styles: Mapping[int, str] | None = None,
) -> Html:
    """Returns a table that scrolls sideways if it must. `align` has an l, r or c for each column; the default is l."""

    def row(kind: str, cells: Sequence[object], style: str) -> Html:
        written = []
        for column, item in enumerate(cells):
            cell = item if isinstance(item, Cell) else Cell(item)
            layout = f"text-align:{ALIGNMENTS[align[column : column + 1] or 'l']};padding:1px 8px"
            written.append(tag(kind, cell.content, style=f"{layout};{cell.style}".rstrip(";"), title=cell.title))
        return tag("tr", *written, style=style) + "\n"

    plain = "background-color:transparent"  # Front ends would stripe the rows.
    head = tag("thead", row("th", header, plain), style=f"border-bottom:{RULE}") if header else None
    body = tag("tbody", *(row("td", cells, (row_styles or {}).get(index, plain)) for index, cells in enumerate(rows)))
    style = f"{TABLE};margin:4px 0;color:inherit"
    return tag("div", tag("table", head, body, style=style), style="overflow-x:auto")


def facts(values: Mapping[str, object]) -> Html:
    """Returns a table of names and values."""
    return table((Cell(name, f"color:{GREY}"), value) for name, value in values.items())


def size(size_bytes: int) -> str:
    """Returns such as `512 B` or `1.5 MiB`."""
    power = min(max(size_bytes.bit_length() - 1, 0) // 10, 4)
    return f"{size_bytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
