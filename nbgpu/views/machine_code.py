"""A kernel's source beside its PTX and SASS."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from nbgpu.compiler.build import Entry
from nbgpu.compiler.disassembler import AssemblyLine, disassemble
from nbgpu.compiler.mangling import demangle
from nbgpu.errors import ArgumentError, DeviceError, entry_point
from nbgpu.runtime.kernel import Kernel, require_kernel
from nbgpu.views import listing, markup
from nbgpu.views.kernels import kernel_name
from nbgpu.views.live import View
from nbgpu.views.markup import Html, tag
from nbgpu.wording import counted, describe

MOST_ROWS = 1000
BANDS = (markup.BLUE, markup.ORANGE, markup.GREEN, markup.PURPLE, markup.TEAL, markup.RED)
# A long line wraps, with a hanging indent.
ROW_STYLE = (
    f"{markup.MONOSPACE};white-space:pre-wrap;margin:0;padding:0 6px 0 78px;text-indent:-72px;border:0;"
    "word-break:normal;overflow-wrap:anywhere;line-height:1.45;color:inherit"
)
LANGUAGES = {"PTX": ("PTX",), "SASS": ("SASS",), "Both": ("PTX", "SASS")}
# A click only sets the menu, so that there is one selection, and Python hears of it. A second click undoes it.
CHOOSE_CLICKED_LINE = (
    "const place = +event.target.closest('[data-place]')?.dataset.place;"
    "const menu = this.closest('.nbgpu-linked').querySelector('select');"
    "if (place && menu && getSelection().isCollapsed) {"
    " menu.selectedIndex = menu.selectedIndex == place ? 0 : place;"
    " menu.dispatchEvent(new Event('change', {bubbles: true})); }"
)


class ListingRow(NamedTuple):
    text: str
    line: int | None  # Of the user's source.


@entry_point
def assembly(kernel: Kernel, language: str = "PTX") -> View:
    """Shows a kernel's source beside its "PTX", its "SASS" or "Both". Pointing at a line lights up its counterparts."""
    import ipywidgets

    require_kernel("assembly", kernel)
    language = {name.upper(): name for name in LANGUAGES}.get(str(language).upper(), language)
    if language not in LANGUAGES:
        raise ArgumentError(f'language must be "PTX", "SASS" or "Both", but got {describe(language)}')
    code = AssemblyPanes(kernel)
    choice = ipywidgets.ToggleButtons(options=list(LANGUAGES), value=language, style={"button_width": "70px"})
    options = [(f"{line}: {code.source.line_text(line)[:60]}", line) for line in code.lines]
    chosen = ipywidgets.Dropdown(options=[("all", 0), *options], description="Line")
    # The source is a widget of its own, so that a choice does not scroll it back to the top.
    source = ipywidgets.HTML(code.source_pane(), layout={"flex": "3 1 0", "min_width": "0", "margin": "0"})
    panes = ipywidgets.HTML(layout={"min_width": "0", "margin": "0"})

    def redraw(_: object = None) -> None:
        panes.value = code.assembly_panes(LANGUAGES[choice.value], chosen.value)
        panes.layout.flex = f"{2 * len(LANGUAGES[choice.value])} 1 0"

    def static() -> Html:
        shares = [(3, source.value)] * bool(code.lines) + [(2 * len(LANGUAGES[choice.value]), panes.value)]
        columns = [tag("div", Html(html), style=f"flex:{share} 1 0;min-width:0") for share, html in shares]
        return tag("div", *columns, class_="nbgpu-linked", style="display:flex")

    redraw()
    choice.observe(redraw, "value")
    chosen.observe(redraw, "value")
    if code.lines:
        hint = markup.note("Point at a line to light up its counterparts. Click a source line to see only its own.")
        rows = [ipywidgets.HBox([choice, chosen]), ipywidgets.HBox([source, panes]), ipywidgets.HTML(hint)]
    else:
        rows = [choice, panes]
    return View(ipywidgets.VBox(rows).add_class("nbgpu-linked"), static, code.text(LANGUAGES[language]))


class AssemblyPanes:
    def __init__(self, kernel: Kernel) -> None:
        self.name, self.entry = kernel_name(kernel), kernel.entry()
        self.source = self.entry.build.source
        self._rows = {"PTX": self._attribute(_ptx(self.entry))}
        self._problems: dict[str, str] = {}
        self.lines = sorted({row.line for row in self._rows["PTX"] if row.line})  # Those that became instructions.
        self._places = {line: place for place, line in enumerate(self.lines, 1)}  # In the menu, after "all".

    def rows(self, language: str) -> list[ListingRow]:
        if language not in self._rows:
            try:
                self._rows[language] = self._attribute(disassemble(self.entry.build.binary.cubin, self.entry.symbol))
            except DeviceError as error:
                self._problems[language] = str(error)
                return []  # The user may install the disassembler, and ask again.
        return self._rows[language]

    def text(self, languages: Sequence[str]) -> str:
        lines = []
        for language in languages:
            rows, last = self.rows(language), None
            lines.append(f"{language} of {self.name}" if rows else self._problems.get(language, ""))
            for row in rows[:MOST_ROWS]:
                if row.line and row.line != last:
                    lines.append(f"// {row.line}: {self.source.line_text(row.line)}")
                lines.append(_indented(row.text))
                last = row.line or last
            lines += [f"... and {len(rows) - MOST_ROWS} more"] * (len(rows) > MOST_ROWS)
        return "\n".join(lines)

    def source_pane(self) -> Html:
        if not self.lines:
            return Html()
        first, last = self._extent(self.lines)
        highlighted = listing.highlight(self.source.code)
        rows = [
            self._row(highlighted[line - 1], line, data_place=self._places.get(line)) for line in range(first, last + 1)
        ]
        pane = _pane(f"{self.name}, from {self.source.label}", rows, "source", onclick=CHOOSE_CLICKED_LINE)
        return markup.panel(None, _links(self.lines), pane)

    def assembly_panes(self, languages: Sequence[str], chosen: int) -> Html:
        """Returns a pane for each language. With a `chosen` line, they hold just its instructions."""
        panes = [self._assembly_pane(language, chosen) for language in languages]
        return markup.panel(None, tag("div", *panes, class_=f"chosen-{chosen}", style="display:flex"))

    def _assembly_pane(self, language: str, chosen: int) -> Html:
        if not (rows := self.rows(language)):
            return _pane(language, [markup.note(self._problems.get(language, ""))], "assembly")
        shown = [row for row in rows if chosen in (0, row.line)]
        count, total = (sum(not row.text.endswith(":") for row in part) for part in (shown, rows))
        drawn = [self._row(listing.highlight_assembly(_indented(text)), line) for text, line in shown[:MOST_ROWS]]
        if len(shown) > MOST_ROWS:
            advice = "" if chosen else " Choose a line to see its own."
            drawn.append(markup.note(f"... and {len(shown) - MOST_ROWS:,} more.{advice}"))
        if not shown:
            drawn.append(markup.note("The compiler has merged this line's work into other lines."))
        instructions = counted(total, "instruction")
        title = f"{language} of line {chosen}: {count:,} of {instructions}" if chosen else f"{language}, {instructions}"
        return _pane(title, drawn, "assembly")

    def _row(self, content: Html, line: int | None, **attributes: object) -> Html:
        number = markup.colored(f"{line or '':>{len(str(len(self.source.lines)))}}  ", markup.GREY)
        if line is None or line not in self._places:
            return tag("pre", number, content, style=f"{ROW_STYLE};background-color:transparent")
        band = markup.tint(BANDS[(self._places[line] - 1) % len(BANDS)], 0.12)
        return tag("pre", number, content, class_=f"line-{line}", style=f"{ROW_STYLE};{band}", **attributes)

    def _extent(self, linked: list[int]) -> tuple[int, int]:
        """Returns the first and last lines of the paragraphs that hold these lines, leaving out other kernels."""
        first, last, text = linked[0], linked[-1], self.source.line_text
        while text(first - 1) and "__global__" not in text(first) and not self.source.lines[first - 2].startswith("}"):
            first -= 1
        while text(last + 1) and not self.source.lines[last - 1].startswith("}") and "__global__" not in text(last + 1):
            last += 1
        return first, last

    def _attribute(self, statements: list[AssemblyLine]) -> list[ListingRow]:
        """An instruction from a header counts for the line that called it."""

        def line_of(trace: Sequence[tuple[str, int]]) -> int | None:
            return next(
                (line for file, line in trace if line and self.entry.build.source_of(file) is self.source), None
            )

        return [ListingRow(text, line_of(trace)) for text, trace in statements]


def _ptx(entry: Entry) -> list[AssemblyLine]:
    """Returns the code of a kernel, and of the functions that it calls."""
    program, statements = entry.build.binary.program, []
    for function in sorted(program.functions_reached(entry.symbol), key=lambda item: (not item.is_kernel, item.name)):
        name, labels = function.name, collections.defaultdict(list)
        for label, index in function.body.labels.items():
            labels[index].append(label.partition("@")[0])
        if name != entry.symbol:
            statements.append(AssemblyLine(f"{demangle(name)}:", ()))
        for index, instruction in enumerate(function.body.instructions):
            statements += [AssemblyLine(f"{label}:", ()) for label in labels[index] if label in function.mentions]
            text = " ".join(function.text[slice(*instruction.span)].split()).rstrip("; ")
            statements.append(AssemblyLine(text.replace(f"{name}_param_", "param_"), instruction.trace))
    return statements


def _indented(text: str) -> str:
    return text if text.endswith(":") else f"  {text}"


def _pane(title: str, rows: list[Html], kind: str, **attributes: object) -> Html:
    scroller = tag(
        "div", *rows, class_=kind, style=f"max-height:440px;overflow:auto;border:{markup.RULE}", **attributes
    )
    heading = tag("div", tag("b", title), style="white-space:nowrap;overflow:hidden;text-overflow:ellipsis")
    return tag("div", heading, scroller, style="flex:1 1 0;min-width:0;contain:inline-size;margin-right:8px")


def _links(lines: list[int]) -> Html:
    """Links by style alone, so it needs no kernel. Where styles are dropped, the numbers and colours remain."""

    def rule(selector: str, style: str) -> str:
        return ",".join(f".nbgpu-linked{selector.format(line)}" for line in lines) + f"{{{style}}}"

    lit = f"{markup.tint(markup.ORANGE, 0.28)}!important;outline:0;box-shadow:inset 3px 0 {markup.ORANGE}"
    # A source line that has scrolled away sticks to the edge of its pane, and must then hide what is under it.
    pinned = "position:sticky;top:0;bottom:0;backdrop-filter:blur(12px)"
    rules = [
        ".nbgpu-linked:has(select) [data-place]{cursor:pointer}",
        rule(":has(.line-{0}:hover) .line-{0}", lit),
        rule(":has(.chosen-{0}) .source .line-{0}", f"{lit};{pinned}"),
        rule(":has(.assembly .line-{0}:hover) .source .line-{0}", pinned),
    ]
    return tag("style", Html("\n".join(rules)))
