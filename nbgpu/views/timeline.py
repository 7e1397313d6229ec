"""The display of `timeline`."""

from typing import Any

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.measure.regions import Timeline
from nbgpu.sizes import ceil_div
from nbgpu.views import markup, plots
from nbgpu.views.markup import Html
from nbgpu.views.registry import displays
from nbgpu.views.timings import timed

COLUMNS = 1200
MOST_WARPS = 64
MOST_TICKS = 12
PALETTE = (*markup.COLORS, "#d4a800", "#e87fb8", "#7fb8e8", "#86c56a", "#8c564b", "#f0a070", "#5050a8")


@displays(Timeline)
def show_timeline(result: Timeline) -> Html:
    regions = list(result.regions.values())
    rows = [
        [
            markup.join([markup.colored("\u2003" * region.depth + "■ ", _color(index)), region.name]),
            *result.fields(region).values(),
        ]
        for index, region in enumerate(regions)
    ]
    body = [markup.note("No thread entered a region.")]
    if regions:
        body = [
            markup.table(rows, ["region", *result.fields(regions[0])], "lrrrr"),
            markup.image(_plot(result), "Regions over time, by SM and by warp"),
        ]
    summary = markup.colored(result.summary, markup.RED) if result.dropped else result.summary
    hint = markup.note("Zoom in with Perfetto: ", markup.code('.save("trace.json")'))
    return markup.panel(f"timeline of {result.kernel}", timed(markup.paragraph(summary), *body), hint)


def _color(region: int) -> str:
    return PALETTE[region % len(PALETTE)]


def _plot(result: Timeline) -> bytes:
    from matplotlib.patches import Patch

    records = result.records
    scale, unit = (1e-3, "µs") if result.device else (1, "steps of the simulator (not a time)")
    sms, sm_rows = np.unique(records["sm"], return_inverse=True)
    on_one = records[records["sm"] == sms[0]]
    warps, first, warp_rows = np.unique(on_one[["block", "warp"]], return_index=True, return_inverse=True)
    order = np.argsort(on_one["start"][first], kind="stable")[:MOST_WARPS]
    shown = np.isin(warp_rows, order)
    order.sort()
    panels = [
        (records, sm_rows, [f"SM {sm}" for sm in sms], "Each SM: the region that most of its warps are in"),
        (
            on_one[shown],
            np.searchsorted(order, warp_rows[shown]),
            [f"block {block}, warp {warp}" for block, warp in warps[order].tolist()],
            f"SM {sms[0]}: " + (f"the first {len(order)} of {len(warps)} warps" if not shown.all() else "each warp"),
        ),
    ]
    heights = [min(0.3 + 0.15 * len(labels), 2.2) for _, _, labels, _ in panels]
    with plots.figure(7, sum(heights) + 1.4) as figure:
        for axes, (own, rows, labels, title) in zip(figure.subplots(2, height_ratios=heights), panels):
            _draw(axes, own, rows, labels, scale)
            axes.set_title(title, loc="left")
        axes.set_xlabel(unit)
        keys = [Patch(color=_color(index), label=plots.literal(name)) for index, name in enumerate(result.names)]
        figure.legend(handles=keys[: len(PALETTE)], loc="outside lower center", ncols=4)
        return plots.png(figure)


def _draw(axes: Any, records: Array, rows: Array, labels: list[str], scale: float) -> None:
    """Paints a grid of pixels, so that the cost does not grow with the number of records as rectangles' would."""
    from matplotlib.colors import to_rgba_array

    origin = int(records["start"].min())
    span = max(int(records["end"].max()) - origin, 1)
    first, last = ((records[edge] - origin) * COLUMNS // span for edge in ("start", "end"))
    regions = records["region"].max() + 1
    changes = np.zeros((regions, len(labels), COLUMNS + 1), np.int32)
    for which, sign in ((records["region"], 1), (_parents(records), -1)):
        has = which >= 0  # While a warp is in a region, it does not count for the one around it.
        np.add.at(changes, (which[has], rows[has], first[has]), sign)
        np.add.at(changes, (which[has], rows[has], last[has]), -sign)
    warps = changes.cumsum(axis=2)[..., :COLUMNS]
    pixels = to_rgba_array([_color(region) for region in range(regions)])[warps.argmax(axis=0)]
    pixels[warps.max(axis=0) <= 0] = 0
    extent = (origin * scale, (origin + span) * scale, len(labels) - 0.5, -0.5)
    axes.imshow(pixels, aspect="auto", interpolation="nearest", extent=extent)
    if len(labels) <= MOST_WARPS:
        axes.hlines(np.arange(0.5, len(labels) - 1), *extent[:2], color="white", linewidth=0.3, alpha=0.6)
    step = ceil_div(len(labels), MOST_TICKS)
    axes.set_yticks(range(0, len(labels), step), labels[::step], fontsize=7)


def _parents(records: Array) -> Array:
    """Returns the region around each record, or -1. A warp's records come in the order that it entered them."""
    parents, places = np.full(len(records), -1), np.arange(len(records))
    for depth in range(1, records["depth"].max() + 1):
        latest = np.maximum.accumulate(np.where(records["depth"] == depth - 1, places, 0))
        is_child = records["depth"] == depth
        parents[is_child] = records["region"][latest[is_child]]
    return parents
