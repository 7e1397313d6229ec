"""Reads the `///` comments of the C++ primitives, for the editor's help and for the reference pages."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from nbgpu.compiler.standard import include_dir

FOLDER = include_dir() / "nbgpu"
HEADERS = sorted(path for path in FOLDER.glob("*.cuh") if path.name != "prelude.cuh")
WIDTH = 120

TOKEN = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | \#(?:\\\n|[^\n])* | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])' | \s+
    | \b(?:public|protected|private):(?!:) | \w+ | .""",
    re.VERBOSE | re.DOTALL,
)
TYPE = re.compile(r"(struct|class|union|enum(?: class)?) (?:(?:alignas|__align__)\(.*?\) )?(\w+)")
FUNCTION = re.compile(r"(operator ?\(\)|operator\b[^(]+|~?\b(?!alignas|__align__|__launch_bounds__|decltype)\w+)\(")
VARIABLE = re.compile(r"(\w+)(?:\[.*?\])* ?(?:=|,(?![^<]*>)|$)")
# What a caller never writes or needs to know.
NOISE = {
    r"\[\[nodiscard\]\] |\b__forceinline__ |\binline ": "",
    r"template <typename(\.\.\. Delay| Delay = \w+)> |, typename(\.\.\. Delay| Delay = \w+)": "",
    r"detail::all_lanes": "0xffffffff",
    r"detail::Given<(\w+)>": r"\1",
}


@dataclass
class Documented:
    """A comment, and the declarations that it describes."""

    name: str
    comment: str
    signatures: list[str]
    fields: list[str] = field(default_factory=list)
    members: list["Documented"] = field(default_factory=list)


@dataclass
class HeaderStatement:
    """What stands between two of `;` and `}`, at one level of braces."""

    comment: str = ""
    head: str = ""
    body: list[str] | None = None
    is_public: bool = True
    starts_paragraph: bool = False


def opening_comment(source: str) -> tuple[str, str]:
    """Returns the text of a header's first `///` block, and the rest of the header."""
    match = re.match(r"(?:///.*\n)+", source)
    if not match:
        raise ValueError("a header must start with a /// block that has a description and an example")
    return re.sub(r"(?m)^/// ?", "", match[0]), source[match.end() :]


def read_header(source: str) -> tuple[str, list[Documented]]:
    """Returns a header's opening comment, and what it documents."""
    comment, rest = opening_comment(source)
    return comment, _entries(TOKEN.findall(rest))


def included_by(name: str) -> set[str]:
    """Returns the headers that this one brings, directly or not."""
    source = (FOLDER / name).read_text(encoding="utf-8")
    direct = re.findall(r"(?m)^#include <nbgpu/(.+)>", source)
    return set(direct).union(*map(included_by, direct))


def _until_closed(tokens: Iterator[str], opening: str, closing: str) -> list[str]:
    inside: list[str] = []
    depth = 1
    for token in tokens:
        depth += (token == opening) - (token == closing)
        if not depth:
            return inside
        inside.append(token)
    raise ValueError(f"a {opening} is never closed")


def _without_comments(tokens: list[str]) -> str:
    text = " ".join("".join(token for token in tokens if not token.startswith(("//", "/*", "#"))).split())
    return text.replace("( ", "(")


def _statements(scope: list[str], is_public: bool) -> Iterator[HeaderStatement]:
    tokens, comment, starts_paragraph = iter(scope), "", True
    head: list[str] = []
    for token in tokens:
        if token in ("public:", "protected:", "private:"):
            is_public, starts_paragraph = token == "public:", True
        elif token.startswith("///") and not head:
            comment += token[3:].removeprefix(" ") + "\n"
        elif comment and (macro := re.match(r"#define \w+(?:\(.*?\))?", token)):
            yield HeaderStatement(comment, macro[0])
            comment = ""
        elif token.isspace() and not head:
            starts_paragraph |= token.count("\n") > 1
        elif token == "(":
            head += ["(", *_until_closed(tokens, "(", ")"), ")"]
        elif token in ("{", ";"):
            body = _until_closed(tokens, "{", "}") if token == "{" else None
            if head:
                yield HeaderStatement(comment, _without_comments(head), body, is_public, starts_paragraph)
            comment, head, starts_paragraph = "", [], False
        elif not token.startswith(("//", "/*", "#")):
            head.append(token)


def _split_template(head: str) -> tuple[str, str]:
    for pattern, replacement in NOISE.items():
        head = re.sub(pattern, replacement, head)
    if not (start := re.match(r"template ?<", head)):
        return "", head
    characters = iter(head[start.end() :])
    parameters = "".join(_until_closed(characters, "<", ">"))
    return f"template <{parameters}>\n", "".join(characters).strip()


def _wrap(signature: str) -> str:
    lines = [""]
    for part in re.split(r"(?<=,)(?= )(?![^<]*>)", signature):
        if lines[-1] and len(lines[-1] + part) >= WIDTH:
            lines.append("   ")
        lines[-1] += part
    return "\n".join(lines)


def _describe(statement: HeaderStatement, scope: str) -> Documented:
    if statement.head.startswith("#define"):
        return Documented(re.findall(r"\w+", statement.head)[1], statement.comment, [statement.head])
    template, head = _split_template(statement.head)
    head = re.sub(r"\)( noexcept)? : \w+(?:[(<].*)?$| =$", lambda match: ")" * match[0].startswith(")"), head)
    kind, function = TYPE.match(head), FUNCTION.search(head)
    if function and re.search(r" = |\w\[", head[: function.start()]):  # A call, in an initial value or an array's size.
        function = None
    if not (match := kind or function or VARIABLE.search(head)):
        raise ValueError(f"no name in the declaration {statement.head!r}")
    start, end = match.span(2 if kind else 1)
    name, head = scope + head[start:end], head[:start] + scope + head[start:]
    is_enum = bool(kind and kind[1].startswith("enum"))
    if is_enum and statement.body:
        head += f" {{ {_without_comments(statement.body).rstrip(',')} }}"
    entry = Documented(name, statement.comment, [template + _wrap(head)])
    if kind and not is_enum and statement.body:
        entry.members = _entries(statement.body, f"{name}::", kind[1] != "class", entry.fields)
    return entry


def _entries(
    tokens: list[str], scope: str = "", is_public: bool = True, fields: list[str] | None = None
) -> list[Documented]:
    """Finds what has a comment. A function straight after one shares it, and a struct's bare data goes in `fields`."""
    found: list[Documented] = []
    follows_function = False
    for statement in _statements(tokens, is_public):
        head, may_share = statement.head, follows_function and not statement.starts_paragraph
        follows_function = False
        if namespace := re.fullmatch(r"namespace ([\w:]+)", head):
            if "detail" not in namespace[1].split("::"):
                found += _entries(statement.body or [], f"{scope}{namespace[1]}::")
        elif not statement.is_public or head.startswith("static_assert"):
            continue
        elif statement.comment:
            found.append(_describe(statement, scope))
            follows_function = "(" in head
        elif may_share and "(" in head:
            found[-1].signatures += _describe(statement, scope).signatures
            follows_function = True
        elif fields is not None and statement.body is None and not re.search(r"\w\(|operator|^friend |::\w+$", head):
            fields.append(head)
    return found
