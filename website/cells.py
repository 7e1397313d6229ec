"""A Sphinx extension that shows a cell as an editor does: highlighted, and with the numbers that reports refer to."""

from typing import ClassVar

from docutils import nodes
from IPython.lib.lexers import IPython3Lexer
from pygments.lexer import bygroups, inherit
from pygments.lexers import CppLexer, CudaLexer
from pygments.token import Keyword, Name, Text
from sphinx.application import Sphinx

MAGICS = ("%%gpu_kernel", "%%gpu_program")


class KernelLexer(CppLexer):
    """C++, with CUDA's words and the magic's line."""

    tokens: ClassVar = {"root": [(rf"\A({'|'.join(MAGICS)})(.*\n)", bygroups(Name.Decorator, Text)), inherit]}
    words: ClassVar = {
        **dict.fromkeys(CudaLexer.function_qualifiers | CudaLexer.variable_qualifiers, Keyword),
        **dict.fromkeys(CudaLexer.vector_types, Keyword.Type),
        **dict.fromkeys(CudaLexer.variables | CudaLexer.functions, Name.Variable),
        "thread": Name,  # A keyword only to Microsoft's compiler.
    }

    def get_tokens_unprocessed(self, text, stack=("root",)):
        for position, token, word in super().get_tokens_unprocessed(text, stack):
            yield position, self.words.get(word, token) if token in Name or token in Keyword else token, word


def dress_cells(app: Sphinx, page: nodes.document) -> None:
    for cell in page.findall(lambda node: isinstance(node, nodes.container) and "exec_count" in node):
        source = cell.next_node(nodes.literal_block)
        if source.astext().lstrip().startswith(MAGICS):
            source["language"], source["linenos"] = "cuda", True
        label = f'<div class="prompt">In [{cell["exec_count"]}]</div>'
        cell.insert(0, nodes.raw("", label, format="html"))


def setup(app: Sphinx) -> None:
    for name in ("cuda", "cpp"):
        app.add_lexer(name, KernelLexer)
    app.add_lexer("python", IPython3Lexer)
    app.connect("doctree-read", dress_cells)
