"""The text of an LLVM module, and of the function that is being written."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

UNLIKELY = "!prof !0"
INVARIANT = "!invariant.load !1"
NONTEMPORAL = "!nontemporal !2"
METADATA = '!0 = !{!"branch_weights", i32 1, i32 4096}\n!1 = !{}\n!2 = !{i32 1}'


class IrModule:
    """Owns the functions that have been written so far."""

    def __init__(self, imports: Mapping[str, str], options: Any = None) -> None:
        """`imports` gives the symbol of each function that is compiled elsewhere. `options` are the caller's own."""
        self.imports, self.options = imports, options
        self.definitions: dict[str, str] = {}

    @property
    def text(self) -> str:
        return "\n".join([*self.definitions.values(), METADATA])


class FunctionBody:
    """Owns the instructions of one function."""

    def __init__(self, module: IrModule) -> None:
        self.module = module
        self.allocas: list[str] = []
        self.lines: list[str] = []
        self._count = 0

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"


_BODY: contextvars.ContextVar[FunctionBody] = contextvars.ContextVar("body")
current_body = _BODY.get


@contextlib.contextmanager
def writing(body: FunctionBody) -> Iterator[None]:
    token = _BODY.set(body)
    try:
        yield
    finally:
        _BODY.reset(token)


def emit(instruction: str) -> None:
    current_body().lines.append(instruction)


def compute(instruction: str) -> str:
    """Emits an instruction that has a result, and returns the result's name."""
    body = current_body()
    name = body.fresh("%v")
    body.lines.append(f"{name} = {instruction}")
    return name


def new_label() -> str:
    return current_body().fresh("b")


def place(label: str) -> None:
    """Starts a block. The one before falls through to it."""
    emit(f"br label %{label}\n{label}:")


def terminate(instruction: str, following: str | None = None) -> None:
    """Ends a block. Unless the `following` block is named, nothing reaches what comes next."""
    emit(f"{instruction}\n{following or new_label()}:")
