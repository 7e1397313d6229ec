"""Writes manual/reference/primitives/ from the headers' `///` comments: `python -m tests.primitives.reference`."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
INCLUDE = ROOT / "nbgpu" / "include"
PAGES = ROOT / "manual" / "reference" / "primitives"
HEADERS = sorted(path for path in (INCLUDE / "nbgpu").glob("*.cuh") if path.name != "prelude.cuh")
WIDTH = 120

TOKEN = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | \#(?:\\\n|[^\n])* | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])' | \s+
    | \b(?:public|protected|private):(?!:) | \w+ | .""",
    re.VERBOSE | re.DOTALL,
)
CODE_BLOCK = re.compile(r"(?<=\n\n)(?:    .*\n|\n(?=    ))+")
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
INDEX = """\
# C++ primitives

Everything is in namespace `gpu`. Every cell has the headers marked "always"; include the others by name.
They are ordinary headers, which `nvcc -std=c++17 -I` with `nbgpu.include_dir()` compiles too.

| Header | Included | What it has |
|---|---|---|
"""


@dataclass
class Entry:
    """A comment, and the declarations that it describes."""

    name: str
    comment: str
    signatures: list[str]
    fields: list[str] = field(default_factory=list)
    members: list["Entry"] = field(default_factory=list)


@dataclass
class Statement:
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


def example_of(source: str) -> tuple[str, str]:
    """Returns a header's example, and its launch options as Python."""
    for block in map(textwrap.dedent, CODE_BLOCK.findall(opening_comment(source)[0])):
        if launch := re.match(r"// Launch: (.+)", block):
            return block, launch[1]
    raise ValueError("a header's first /// block needs an indented example that starts with `// Launch: `")


def until_closed(tokens: Iterator[str], opening: str, closing: str) -> list[str]:
    inside, depth = [], 1
    for token in tokens:
        depth += (token == opening) - (token == closing)
        if not depth:
            return inside
        inside.append(token)
    raise ValueError(f"a {opening} is never closed")


def without_comments(tokens: list[str]) -> str:
    text = " ".join("".join(token for token in tokens if not token.startswith(("//", "/*", "#"))).split())
    return text.replace("( ", "(")


def statements(scope: list[str], is_public: bool) -> Iterator[Statement]:
    tokens, comment, head, starts_paragraph = iter(scope), "", [], True
    for token in tokens:
        if token in ("public:", "protected:", "private:"):
            is_public, starts_paragraph = token == "public:", True
        elif token.startswith("///") and not head:
            comment += token[3:].removeprefix(" ") + "\n"
        elif comment and (macro := re.match(r"#define \w+(?:\(.*?\))?", token)):
            yield Statement(comment, macro[0])
            comment = ""
        elif token.isspace() and not head:
            starts_paragraph |= token.count("\n") > 1
        elif token == "(":
            head += ["(", *until_closed(tokens, "(", ")"), ")"]
        elif token in ("{", ";"):
            body = until_closed(tokens, "{", "}") if token == "{" else None
            if head:
                yield Statement(comment, without_comments(head), body, is_public, starts_paragraph)
            comment, head, starts_paragraph = "", [], False
        elif not token.startswith(("//", "/*", "#")):
            head.append(token)


def split_template(head: str) -> tuple[str, str]:
    for pattern, replacement in NOISE.items():
        head = re.sub(pattern, replacement, head)
    if not (start := re.match(r"template ?<", head)):
        return "", head
    characters = iter(head[start.end() :])
    parameters = "".join(until_closed(characters, "<", ">"))
    return f"template <{parameters}>\n", "".join(characters).strip()


def wrap(signature: str) -> str:
    lines = [""]
    for part in re.split(r"(?<=,)(?= )(?![^<]*>)", signature):
        if lines[-1] and len(lines[-1] + part) >= WIDTH:
            lines.append("   ")
        lines[-1] += part
    return "\n".join(lines)


def describe(statement: Statement, scope: str) -> Entry:
    if statement.head.startswith("#define"):
        return Entry(re.findall(r"\w+", statement.head)[1], statement.comment, [statement.head])
    template, head = split_template(statement.head)
    head = re.sub(r"\)( noexcept)? : \w+(?:[(<].*)?$| =$", lambda match: ")" * match[0].startswith(")"), head)
    kind, function = TYPE.match(head), FUNCTION.search(head)
    if function and " = " in head[: function.start()]:  # A call, in a variable's initial value.
        function = None
    if not (match := kind or function or VARIABLE.search(head)):
        raise ValueError(f"no name in the declaration {statement.head!r}")
    start, end = match.span(2 if kind else 1)
    name, head = scope + head[start:end], head[:start] + scope + head[start:]
    is_enum = bool(kind and kind[1].startswith("enum"))
    if is_enum and statement.body:
        head += f" {{ {without_comments(statement.body).rstrip(',')} }}"
    entry = Entry(name, statement.comment, [template + wrap(head)])
    if kind and not is_enum and statement.body:
        entry.members = entries(statement.body, f"{name}::", kind[1] != "class", entry.fields)
    return entry


def entries(tokens: list[str], scope: str = "", is_public: bool = True, fields: list[str] | None = None) -> list[Entry]:
    """Finds what has a comment. A function straight after one shares it, and a struct's bare data goes in `fields`."""
    found: list[Entry] = []
    follows_function = False
    for statement in statements(tokens, is_public):
        head, may_share = statement.head, follows_function and not statement.starts_paragraph
        follows_function = False
        if namespace := re.fullmatch(r"namespace ([\w:]+)", head):
            if "detail" not in namespace[1].split("::"):
                found += entries(statement.body or [], f"{scope}{namespace[1]}::")
        elif not statement.is_public or head.startswith("static_assert"):
            continue
        elif statement.comment:
            found.append(describe(statement, scope))
            follows_function = "(" in head
        elif may_share and "(" in head:
            found[-1].signatures += describe(statement, scope).signatures
            follows_function = True
        elif fields is not None and statement.body is None and not re.search(r"\w\(|operator|^friend |::\w+$", head):
            fields.append(head)
    return found


def markdown(comment: str) -> str:
    return CODE_BLOCK.sub(lambda match: f"```cpp\n{textwrap.dedent(match[0])}```\n", comment)


def sections(entry: Entry, level: int) -> Iterator[str]:
    fields = " {\n" + "".join(f"  {line};\n" for line in entry.fields) + "}" if entry.fields else ""
    code = "\n".join(text if text.startswith("#") else f"{text}{fields};" for text in entry.signatures)
    yield f"{'#' * level} `{entry.name}`\n\n```cpp\n{code}\n```\n\n{markdown(entry.comment)}"
    for member in entry.members:
        yield from sections(member, level + 1)


def page(name: str, source: str) -> str:
    comment, rest = opening_comment(source)
    parts = [f"# `<nbgpu/{name}>`\n\n{markdown(comment)}"]
    parts += [section for entry in entries(TOKEN.findall(rest)) for section in sections(entry, 2)]
    return "\n".join(parts)


def included_by(name: str) -> set[str]:
    source = (INCLUDE / "nbgpu" / name).read_text(encoding="utf-8")
    direct = re.findall(r"(?m)^#include <nbgpu/(.+)>", source)
    return set(direct).union(*map(included_by, direct))


def pages() -> dict[str, str]:
    """Returns the text of each page, by its file's name."""
    result, index, always = {}, INDEX, included_by("prelude.cuh")
    for header in HEADERS:
        source = header.read_text(encoding="utf-8")
        try:
            result[f"{header.stem}.md"] = page(header.name, source)
        except ValueError as error:
            raise ValueError(f"{header.name}: {error}") from None
        summary = re.split(r"(?<=\.)\s", opening_comment(source)[0])[0].replace("\n", " ").replace("|", r"\|")
        index += f"| [`{header.name}`]({header.stem}.md) | {'always' if header.name in always else ''} | {summary} |\n"
    return {**result, "README.md": index}


def main() -> None:
    texts = pages()
    PAGES.mkdir(exist_ok=True)
    for path in PAGES.glob("*.md"):
        if path.name not in texts:
            path.unlink()
    for name, text in texts.items():
        (PAGES / name).write_text(text, encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
