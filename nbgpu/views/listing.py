"""Lines of code, highlighted."""

import itertools
import re

from nbgpu.views import markup
from nbgpu.views.markup import Cell, Html

LONGEST_LINE = 200
# The first match wins.
TOKEN_COLORS = {
    "Token.Comment.Preproc": markup.PURPLE,
    "Token.Comment": markup.GREY,
    "Token.Keyword.Type": markup.TEAL,
    "Token.Keyword": markup.BLUE,
    "Token.Name.Builtin": markup.PURPLE,
    "Token.Literal.String": markup.ORANGE,
    "Token.Literal.Number": markup.GREEN,
}
PYTHON_FUNCTION = re.compile(r"(?m)^[ \t]*def \w+\(")  # As a wrapped Triton or Numba kernel has.
ASSEMBLY = re.compile(
    r"(?P<comment>//.*)|(?P<label>^\s*[\w$.]+:$)|(?P<guard>@!?%?\w+)"
    r"|(?P<opcode>(?<![^\s{;])[A-Za-z][\w.:]*(?=\s+\S|;))"
    r"|(?P<number>(?<![\w%$.])(?:0[xfd][\da-fA-F]+|\d[\d.]*(?:e[+-]?\d+)?))"
)
ASSEMBLY_COLORS = {"comment": markup.GREY, "label": markup.TEAL, "guard": markup.PURPLE, "number": markup.GREEN}


def highlight(text: str) -> list[Html]:
    """Returns the markup of each line of a kernel. Pass a whole source, since a comment may span lines."""
    from pygments.lexers.c_like import CudaLexer
    from pygments.lexers.python import PythonLexer

    lines = [Html()]
    lexer = PythonLexer if PYTHON_FUNCTION.search(text) else CudaLexer
    tokens = lexer(stripnl=False, ensurenl=False).get_tokens(text + "\n")
    for color, group in itertools.groupby(tokens, lambda token: _color(str(token[0]))):
        for index, piece in enumerate("".join(value for _, value in group).split("\n")):
            if index:
                lines.append(Html())
            lines[-1] += markup.colored(piece, color) if color and piece.strip() else piece
    return lines[:-1]


def highlight_assembly(line: str) -> Html:
    """Returns the markup of a line of PTX or SASS."""
    parts: list[str] = []
    position, colors = 0, {**ASSEMBLY_COLORS, "opcode": markup.BLUE}
    for match in ASSEMBLY.finditer(line):
        color = colors.get(match.lastgroup or "")
        parts += [line[position : match.start()], markup.colored(match[0], color) if color else match[0]]
        position = match.end()
        if match.lastgroup == "opcode":
            colors = ASSEMBLY_COLORS  # Later words are operands.
    return markup.join([*parts, line[position:]])


def number_cell(number: int | str) -> Cell:
    """Returns a table's cell for a line's number."""
    return Cell(number, f"{markup.MONOSPACE};color:{markup.GREY}")


def code_cell(line: Html | str) -> Cell:
    """Returns a table's cell for a line of code, which keeps its indentation even where styles are dropped."""
    style = f"{markup.MONOSPACE};margin:0;padding:0;border:0;background:none;color:inherit;line-height:1.4"
    return Cell(markup.tag("pre", line, style=style))


def clipped_cell(text: str, highlighted: Html) -> Cell:
    """Returns the cell for a line of source. A very long line is cut short, and loses its colours."""
    return code_cell(highlighted if len(text) <= LONGEST_LINE else f"{text[:LONGEST_LINE]} ...")


def _color(token: str) -> str:
    return next((color for kind, color in TOKEN_COLORS.items() if token.startswith(kind)), "")
