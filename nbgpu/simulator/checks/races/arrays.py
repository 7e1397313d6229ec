"""Follows pointers from a kernel into the functions that it calls."""

import collections
from collections.abc import Iterator

from nbgpu.ptx.analysis.provenance import UNKNOWN, Provenance, Root, propagate
from nbgpu.ptx.program import Function
from nbgpu.ptx.syntax import Address, Instruction, Operand, Symbol
from nbgpu.simulator.analysis.routine import Call


class KernelArrays:
    """The kernel's parameters and the variables that each access may reach. A function's calls are not told apart."""

    def __init__(self, functions: tuple[Function, ...]) -> None:
        """The kernel comes first."""
        self._provenances = {item.name: Provenance(item.body) for item in functions}
        self._own = {parameter.name for parameter in functions[0].parameters}
        self._passed = collections.defaultdict[Root, set[Root]](set)  # To each word of a function's parameters.
        dependents, callees = collections.defaultdict[Root, list[Root]](list), {item.name: item for item in functions}
        inner = {parameter.name for item in functions[1:] for parameter in item.parameters}
        for caller in functions:
            for word, value in _arguments(caller, callees):
                self._passed.setdefault(word, set())
                for root in self._provenances[caller.name].of(value):
                    if root.is_loaded and root.symbol in inner:
                        dependents[root].append(word)
                    else:
                        self._passed[word].add(self._known(root))
        propagate(self._passed, dependents)

    def of(self, function: Function, access: Instruction) -> set[Root]:
        roots = self._provenances[function.name].of(access.address)
        return set[Root]().union(*(self._passed.get(root, {self._known(root)}) for root in roots)) or {UNKNOWN}

    def _known(self, root: Root) -> Root:
        return UNKNOWN if root.is_loaded and root.symbol not in self._own else root


def _arguments(caller: Function, functions: dict[str, Function]) -> Iterator[tuple[Root, Operand]]:
    """Yields each word of a parameter that a call may fill, and its value. A call by a pointer may reach any callee."""
    stored: list[tuple[Symbol, int, Operand]] = []
    for item in caller.body.instructions:
        match item.decoded.name, item.decoded.space, item.operands:
            case "st", "param", (Address(Symbol() as argument, offset), value):
                stored.append((argument, offset, value))
            case "call", _, _:
                call = Call.of(item)
                for callee in (own for own in functions.values() if call.name in ("", own.name) and not own.is_kernel):
                    names = dict(zip(call.arguments, (parameter.name for parameter in callee.parameters)))
                    yield from ((Root(names[own], at, True), value) for own, at, value in stored if own in names)
                stored = []
