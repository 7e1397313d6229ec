"""Which definitions of a program mention which, by name, and which of them are marked as device or host code."""

import bisect
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from nbgpu.compiler.declarations import parameter_names
from nbgpu.compiler.outline import Definition, DefinitionKind, outline
from nbgpu.compiler.source import COMMENT, LITERAL

DEVICE_MARKS = {"__global__", "__device__", "__constant__", "__shared__", "__managed__"}
HOST_CODE = re.compile(
    r"<<<|\b(?:main\s*\(|__host__|(?:cout|cerr|[io]f?stream|stderr|chrono|PYBIND11_MODULE)\b|(?:torch|at)\s*::"
    r"|std\s*::\s*(?:vector|string)\b|cuda(?:Malloc|Free|Mem|DeviceSync|Get|Event|Stream|Launch|Error)|cublas)"
)
WORD = re.compile(r"[A-Za-z_]\w*")
NOT_CODE = re.compile(rf"{COMMENT}|{LITERAL}|\\\n", re.DOTALL)
DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(.*)", re.MULTILINE)
NOT_USERS_MACRO = re.compile(r"_|CUDA|defined$|NDEBUG$|WIN(32|64)$")


class References:
    """The definitions in some of a program's files, and the macros in all of them."""

    def __init__(self, texts: Mapping[str, str], split: Collection[str]) -> None:
        """Only the files in `split` are split into definitions. All that the others mention counts as used."""
        self.outlines = {name: outline(text) for name, text in texts.items() if name in split}
        self.file_of = {item: name for name, file in self.outlines.items() for item in file.definitions}
        self._macros: dict[str, list[str]] = defaultdict(list)  # Every body that each has, in any branch.
        self._words_elsewhere: set[str] = set()
        for name, text in texts.items():
            macros, words = _macros_and_words(text)
            self._words_elsewhere.update(() if name in split else words)
            for macro, body in macros:
                self._macros[macro].append(body)
        self._device_words = DEVICE_MARKS | self._macros_with(re.compile("|".join(DEVICE_MARKS)))
        self._host_macros = self._macros_with(HOST_CODE)
        self._device: set[Definition] = set()
        for item in reversed(self.file_of):  # Members come before their class.
            if item in self._device or self._is_marked(item):
                self._device.update(filter(None, [item, item.parent]))

    def is_device(self, item: Definition) -> bool:
        return item in self._device

    def is_host(self, words: list[str]) -> bool:
        return bool(HOST_CODE.search(" ".join(words))) or not self._host_macros.isdisjoint(words)

    def has_host_code(self) -> bool:
        return any(self.is_host(item.head + item.body) for item in self.file_of if not self.is_device(item))

    def is_removable(self, item: Definition) -> bool:
        """Device code stays, and so does all that a class's layout may depend on."""
        if self.is_device(item):
            return False
        if item.kind is DefinitionKind.FUNCTION:
            return item.parent is None or self._macros.keys().isdisjoint(item.names)
        return item.parent is None or item.head[0] in ("static", "using", "typedef", "friend")

    def names_of(self, item: Definition) -> list[str]:
        """Returns the names by which a definition is used, or none if it may be used without being named."""
        is_part_of_class = item.parent is not None and not item.body
        return [] if is_part_of_class or not self._macros.keys().isdisjoint(item.names) else item.names

    def reach(
        self, roots: Iterable[str], pinned: Collection[Definition], words_of: Callable[[Definition], list[str]]
    ) -> tuple[set[Definition], set[str]]:
        """Returns the definitions that device code may be using, and the words that they mention.

        It starts from the device code, the words in `roots` and the `pinned` definitions. `words_of` gives
        the tokens of a definition that count.
        """
        classes = {name for item in self.file_of if item.kind is DefinitionKind.CLASS for name in item.names}
        waiting: dict[str | Definition, list[Definition]] = defaultdict(list)
        for item in self.file_of:
            for key in filter(None, [item.parent, item.qualifier, *self.names_of(item)]):
                waiting[key].append(item)
        kept: set[Definition] = set()
        mentioned: set[str] = set()

        def is_used(item: Definition) -> bool:
            if item.parent and item.parent not in kept:
                return False
            if self.is_device(item) or item in pinned:
                return True
            is_class_used = item.qualifier in mentioned or item.qualifier not in classes
            return is_class_used and (not self.names_of(item) or not mentioned.isdisjoint(item.names))

        pending: list[str | Definition] = [*roots, *self._words_elsewhere, *self.file_of]
        while pending:
            key = pending.pop()
            if isinstance(key, str) and key not in mentioned:
                mentioned.add(key)
                pending += WORD.findall(" ".join(self._macros.get(key, ())))
                pending += waiting.get(key, ())
            elif isinstance(key, Definition) and key not in kept and is_used(key):
                kept.add(key)
                pending += set(words_of(key)).difference(parameter_names(key))
                pending += waiting.get(key, ())
        return kept, mentioned

    def around(self, name: str, line: int) -> Iterator[Definition]:
        """Gives the innermost definitions that have a part of a line."""
        file = self.outlines[name]
        found = [item for item in file.definitions if file.line_of(item.start) <= line <= file.line_of(item.end - 1)]
        classes = {item.parent for item in found}
        return (item for item in found if item not in classes)

    def last_open_condition(self, name: str, kept: set[Definition], mentioned: set[str], given: set[str]) -> int:
        """Returns the offset of a file's last `#if` that shapes device code and tests a macro that nothing sets.

        A header that is missing before it might have set that macro. `given` are the macros from the options.
        """
        file = self.outlines[name]
        spans = [(item.start, item.end) for item in file.definitions if item in kept and not item.parent]
        defined_at: dict[str, int] = {}
        for directive in file.directives:
            if directive.name == "define" and (macro := WORD.match(directive.text)):
                defined_at.setdefault(macro[0], directive.start)
                spans += [(directive.start, directive.start)] * (macro[0] in mentioned)
        starts, ends = sorted(start for start, _ in spans), sorted(end for _, end in spans)
        for directive in reversed(file.directives):
            is_used = bisect.bisect(starts, directive.end) > bisect.bisect(ends, directive.start)
            if directive.name.startswith(("if", "elif")) and is_used:
                for word in set(re.findall(r"\b[A-Za-z_]\w*", directive.text)) - given:
                    is_set = defined_at[word] < directive.start if word in defined_at else word in self._macros
                    if not is_set and not NOT_USERS_MACRO.match(word):
                        return directive.start
        return -1

    def _is_marked(self, item: Definition) -> bool:
        if not self._device_words.isdisjoint(item.head) or "__global__" in item.body:  # A brace may be missing.
            return True
        # A host function has these only inside a `__device__` lambda.
        return ("threadIdx" in item.body or "blockIdx" in item.body) and self._device_words.isdisjoint(item.body)

    def _macros_with(self, pattern: re.Pattern[str]) -> set[str]:
        """Returns the macros whose expansion may match."""
        users: dict[str, list[str]] = defaultdict(list)
        pending = []
        for name, bodies in self._macros.items():
            pending += [name] * any(map(pattern.search, bodies))
            for word in set(WORD.findall(" ".join(bodies))):
                users[word].append(name)
        found = set()
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += users[name]
        return found


@functools.lru_cache(maxsize=1024)
def _macros_and_words(text: str) -> tuple[list[tuple[str, str]], set[str]]:
    """Returns a file's macros with their bodies, and the words outside them. This is much quicker than an outline."""
    code = NOT_CODE.sub(" ", text)
    return DEFINE.findall(code), set(WORD.findall(DEFINE.sub("", code)))
