"""The names that every CUDA cell may use: the language's, the toolkit's and the primitives'.

Signatures are read from the installed headers, so they are those of the compiler in use.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from nbgpu.compiler.standard import include_dir
from nbgpu.compiler.toolkit import toolkit
from nbgpu.notebook import language, primitives

# Under the header that a cell must include to get them, or "" for the built-in ones.
TOOLKIT_HEADERS = {
    "": (
        *("device_atomic_functions.h", "sm_*_atomic_functions.h", "sm_*_intrinsics.h", "vector_functions.h"),
        *("crt/device_functions.h", "crt/device_double_functions.h", "crt/math_functions.h", "crt/sm_*_rt.h"),
    ),
    **{name: (name,) for name in ("cuda_fp16.h", "cuda_bf16.h")},
}
# A documentation comment, or a declaration that starts with the toolkit's macros for `__device__`.
DECLARATION = re.compile(
    r"/\*\*(?P<comment>.*?)\*/"
    r"|^(?P<head>(?:extern |static |inline )*__(?:device__|\w+_DECL_*)\s[\w\s*&]*?)\b(?P<name>[a-z_]\w*)"
    r" ?\((?P<parameters>[^()]*)\)",
    re.MULTILINE | re.DOTALL,
)
RUNTIME_DECLARATION = re.compile(
    r"/\*\*(?P<comment>.*?)\*/"
    r"|^(?P<head>extern __host__ [\w *]*?)\b(?P<name>cuda[A-Z]\w+)\((?P<parameters>[^;]*)\);",
    re.MULTILINE | re.DOTALL,
)
RUNTIME_TYPE = re.compile(r"\b(cuda\w+_t(?=;)|cudaDeviceProp\b)")
RUNTIME_CONSTANT = re.compile(r"^(?: +|#define )(cuda[A-Z]\w+)[ =]+\w+,? *(?:/\*\*< (.*?) *\*/)?$", re.MULTILINE)
DEFAULT_VALUE = re.compile(r"__dv\((\w+)\)")
DECORATION = re.compile(r"\b(?:extern|static|inline|CUDARTAPI|__cdecl|__[A-Z]\w+|__\w+__)\s")
INTERNAL = re.compile(
    r"^_[^_]|^__(?:[A-Z]|nv|internal|libcpp|[a-z]+Atomic|(?:is)?finite|isinf|isnan|signbit|prof_|pm\d)|^cuda|_(?:impl|\d\da)$"
)
BRIEF = re.compile(r"\\brief(.*?)(?:\n[\s*]*(?:\n|\\(?:details|param|return))|\Z)", re.DOTALL)
DOXYGEN = re.compile(r"\n\s*\*|\\latexonly.*?\\endlatexonly|\\xmlonly.*?\\endxmlonly|\\(?:p|\w*formula)\b", re.DOTALL)


class KnownName(NamedTuple):
    """A name, or those of its overloads that share a comment."""

    name: str  # With its namespaces.
    kind: str  # In the words of Jupyter's completer: "function", "class", "module", "keyword" or "instance".
    signatures: tuple[str, ...] = ()
    comment: str = ""
    header: str = ""  # Where a cell must include one.

    @property
    def help(self) -> str:
        parts = ["\n".join(self.signatures) or self.name, self.comment.strip()]
        return "\n\n".join(filter(None, [*parts, self.header and f"#include <{self.header}>"]))


Symbols = dict[str, list[KnownName]]


@functools.cache
def symbols() -> Symbols:
    found: Symbols = {}
    for symbol in dict.fromkeys((*_language(), *_toolkit(), *_c_library(), *_primitives())):
        found.setdefault(symbol.name, []).append(symbol)
    for name in list(found):
        while name := name.rpartition("::")[0]:
            found.setdefault(name, [KnownName(name, "module", (f"namespace {name}",))])
    return found


@functools.cache
def program_symbols() -> Symbols:
    """A whole program also has the runtime API."""
    functions = _functions(_toolkit_text(["cuda_runtime_api.h"]), RUNTIME_DECLARATION, {})
    types = _toolkit_text(["driver_types.h"])
    names = [KnownName(name, "class") for name in RUNTIME_TYPE.findall(types)]
    names += [KnownName(name, "instance", (), comment) for name, comment in RUNTIME_CONSTANT.findall(types)]
    return symbols() | {symbol.name: [symbol] for symbol in (*functions, *names)}


def _language() -> Iterator[KnownName]:
    for name, (declaration, comment) in language.DECLARED.items():
        yield KnownName(name, "function" if "(" in declaration else "instance", (declaration,), comment)
    yield from (KnownName(name, "keyword", (), comment) for name, comment in language.SPECIFIERS.items())
    yield from (KnownName(name, "keyword") for name in language.KEYWORDS)
    yield from (KnownName(name, "class") for name in language.TYPES)


def _toolkit() -> Iterator[KnownName]:
    for header, patterns in TOOLKIT_HEADERS.items():
        for symbol in _functions(_toolkit_text(patterns), DECLARATION, {} if header else language.FUNCTIONS):
            if not INTERNAL.search(symbol.name):
                yield symbol._replace(header=header)


def _toolkit_text(patterns: Iterable[str]) -> str:
    paths = (path for name in patterns for folder in toolkit().include_dirs for path in sorted(folder.glob(name)))
    return "".join(path.read_text("utf-8", "replace") for path in paths)


def _functions(text: str, declaration: re.Pattern[str], own_comments: Mapping[str, str]) -> list[KnownName]:
    signatures: dict[str, dict[str, None]] = {}
    comments, comment = dict(own_comments), ""
    for match in declaration.finditer(text):
        if name := match["name"]:
            signature = DECORATION.sub("", f"{match['head']} {name}({match['parameters']})")
            signatures.setdefault(name, {})[" ".join(DEFAULT_VALUE.sub(r"= \1", signature).split())] = None
            comments[name] = comments.get(name) or _brief(comment)
        comment = match["comment"] or ""
    return [KnownName(name, "function", tuple(found), comments[name]) for name, found in signatures.items()]


def _brief(comment: str) -> str:
    match = BRIEF.search(comment)
    return " ".join(DOXYGEN.sub(" ", match[1]).split()) if match else ""


def _c_library() -> Iterator[KnownName]:
    text = (include_dir() / "nbgpu" / "detail" / "c_library.cuh").read_text(encoding="utf-8")
    for match in re.finditer(r"(?m)^(?:#define (?P<macro>[A-Z]\w+)|using (?P<type>[a-z]\w+) =).*", text):
        yield KnownName(match["macro"] or match["type"], "instance" if match["macro"] else "class", (match[0],))


def _primitives() -> Iterator[KnownName]:
    always = primitives.included_by("prelude.cuh")
    for path in sorted(primitives.HEADERS, key=lambda path: path.name not in always):
        header = "" if path.name in always else f"nbgpu/{path.name}"
        comment, entries = primitives.read_header(path.read_text(encoding="utf-8"))
        yield from _documented(entries, header)
        scope = f"gpu::{path.stem}"
        if any(entry.name.startswith(f"{scope}::") for entry in entries):
            yield KnownName(scope, "module", (f"namespace {scope}",), comment, header)


def _documented(entries: Iterable[primitives.Documented], header: str) -> Iterator[KnownName]:
    for entry in entries:
        head = entry.signatures[0].rpartition(entry.name)
        is_type = re.search(r"\b(?:struct|class|enum|using)\b", head[0].rpartition("\n")[2])
        kind = "class" if is_type else "function" if head[2].startswith("(") else "instance"
        yield KnownName(entry.name, kind, tuple(entry.signatures), entry.comment, header)
        yield from _documented(entry.members, header)
        for field in entry.fields:
            for name in re.findall(r"(\w+)(?:\[.*?\])* ?(?:=[^,]*)?(?:,|$)", field):
                yield KnownName(f"{entry.name}::{name}", "instance", (field,), "", header)
        if enumerators := re.search(r"\benum .*\{(.*)\}", entry.signatures[0], re.DOTALL):
            for name in re.findall(r"(?:^|,)\s*(\w+)", enumerators[1]):
                yield KnownName(f"{entry.name}::{name}", "instance", tuple(entry.signatures), entry.comment, header)
