"""Native functions, written as Python functions."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from nbgpu.native.control import ret
from nbgpu.native.module import FunctionBody, IrModule, compute, current_body, emit, writing
from nbgpu.native.records import Exclusive
from nbgpu.native.values import U64, Value

Result = TypeVar("Result")
INLINE, RARE = "alwaysinline", "noinline cold"


class Function(Generic[Result]):
    """Calling it emits a call, and adds it to the module that is being written. With no `body`, it is a C function."""

    def __init__(
        self,
        name: str,
        parameters: Sequence[type[Value]],
        result: type[Result] | None,
        body: Callable[..., Result] | None = None,
        attributes: str = "",
    ) -> None:
        self.name, self.parameters, self._body, self._attributes = name, tuple(parameters), body, attributes
        self.result: Any = result
        self._returned = getattr(result, "llvm", "void")

    def __call__(self, *arguments: Any) -> Result:
        return self._call(self._require(current_body().module), arguments)

    def address(self) -> U64:
        return U64.named(compute(f"ptrtoint {self._pointer_type} {self._require(current_body().module)} to i64"))

    def call_at(self, address: U64, *arguments: Any) -> Result:
        """Calls whichever function of this signature lies at `address`."""
        return self._call(compute(f"inttoptr {address.typed} to {self._pointer_type}"), arguments)

    def define(self, module: IrModule) -> None:
        """Writes it in `module` now, and not only when it is first called."""
        self._require(module)

    def export(self, module: IrModule) -> None:
        """Defines it in `module`, for Python or other modules to call."""
        self._require(module)
        module.definitions[self.name] = module.definitions[self.name].replace("define internal", "define", 1)

    @property
    def _pointer_type(self) -> str:
        return f"{self._returned} ({', '.join(kind.llvm for kind in self.parameters)})*"

    def _call(self, callee: str, arguments: Sequence[Any]) -> Any:
        typed = ", ".join([kind(item).typed for kind, item in zip(self.parameters, arguments, strict=True)])
        call = f"call {self._returned} {callee}({typed})"
        return emit(call) if self.result is None else self.result.named(compute(call))

    def _require(self, module: IrModule) -> str:
        symbol = f'@"{module.imports.get(self.name, self.name)}"'
        if self.name in module.definitions:
            return symbol
        parameters = ", ".join(
            f"{kind.llvm}{' noalias' * (kind is Exclusive)} %p{number}" for number, kind in enumerate(self.parameters)
        )
        header = f"{self._returned} {symbol}({parameters}) nounwind"
        module.definitions[self.name] = f"declare {header}"  # A function may call itself.
        if self._body and self.name not in module.imports:
            with writing(body := FunctionBody(module)):
                result = self._body(*(kind.named(f"%p{number}") for number, kind in enumerate(self.parameters)))
                if result is not None or self.result is None:
                    ret(None if result is None else self.result(result))
            lines = [f"define internal {header} {self._attributes} {{", *body.allocas, *body.lines, "unreachable }"]
            module.definitions[self.name] = "\n".join(lines)
        return symbol


def function(body: Callable[..., Result], attributes: str = "") -> Function[Result]:
    """Makes a native function, with the types of the annotations."""
    *parameters, result = body.__annotations__.values()
    return Function(f"{body.__module__}.{body.__name__}", parameters, result, body, attributes)


def inline(body: Callable[..., Result]) -> Function[Result]:
    """The same, for a short function that optimized code always inlines."""
    return function(body, INLINE)


def rare(body: Callable[..., Result]) -> Function[Result]:
    """The same, for one that seldom runs, and is kept out of its callers' way."""
    return function(body, RARE)
