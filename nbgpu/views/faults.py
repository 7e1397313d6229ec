"""A fault, with the source around each line that it names."""

import itertools

from nbgpu.errors import Error, Quote
from nbgpu.views import listing, markup
from nbgpu.views.markup import Cell, Html
from nbgpu.views.registry import displays

CONTEXT_LINES = 3
Remarks = dict[int, list[str]]  # By line.


@displays(Error)
def show_error(error: Error) -> Html:
    headline, _, rest = str(error).partition("\n")
    title = markup.join([markup.colored(type(error).__name__, markup.RED), ": ", headline])
    return markup.panel(title, listing.code_cell(rest).content if rest else None, *_tables(error))


def excerpts(error: Error) -> Html:
    """Returns the source alone, to follow the message."""
    return markup.panel(None, *_tables(error))


def _tables(error: Error) -> list[Html]:
    """Returns a table for each source that the message quotes."""
    quotes: dict[str, Quote] = {quote.text: quote for quote in getattr(error, "quotes", ())}
    sources: dict[tuple[str, str], Remarks] = {}
    # A quoted line belongs to the last sentence above it: "thread 3 reads it". Its callers are left unmarked.
    sentence, marked = "", set[tuple[str, str]]()
    for line in map(str.strip, str(error).split("\n")):
        if quote := quotes.get(line) or quotes.get(f"{line}   "):
            if (source := (quote.label, quote.code)) not in marked:
                marked.add(source)
                remarks = sources.setdefault(source, {}).setdefault(quote.line, [])
                remarks += [sentence] * (sentence not in remarks)
        else:
            sentence, marked = line.removesuffix(" at"), set()  # The line that followed "at" is above it here.
    return [_table(label, code, remarks) for (label, code), remarks in sources.items()]


def _table(label: str, code: str, remarks: Remarks) -> Html:
    lines = code.rstrip().split("\n")[: max(remarks) + CONTEXT_LINES]
    first = next((number for number, text in enumerate(lines, 1) if text.strip()), 1)
    near = {line + offset for line in remarks for offset in range(-CONTEXT_LINES, CONTEXT_LINES + 1)}
    shown = sorted(near & set(range(first, len(lines) + 1)))
    if label == "PTX":
        marked = {number: listing.highlight_assembly(lines[number - 1]) for number in shown}
    else:
        marked = dict(enumerate(listing.highlight("\n".join(lines)), 1))
    rows: list[tuple[object, object]] = []
    styles = {}
    for previous, number in itertools.pairwise([shown[0] - 1, *shown] if shown else []):
        if number > previous + 1:
            rows.append((listing.number_cell("⋮"), ""))
        if number in remarks:
            styles[len(rows)] = markup.tint(markup.RED, 0.16)
        rows.append((listing.number_cell(number), listing.clipped_cell(lines[number - 1], marked[number])))
        rows += [("", Cell(f"↑ {remark}", f"color:{markup.RED}")) for remark in remarks.get(number, ())]
    return markup.table(rows, ("", label), "rl", styles)
