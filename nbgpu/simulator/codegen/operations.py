"""Emits an `Operation`. A long one becomes a function, so that unoptimized code has only a call in its place."""

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from nbgpu.native import U64, Function, Value, ret, select, when
from nbgpu.native.functions import INLINE, RARE
from nbgpu.native.module import current_body
from nbgpu.simulator.analysis.registers import may_divide_by_zero
from nbgpu.simulator.analysis.routine import Routine
from nbgpu.simulator.codegen import poison as rules
from nbgpu.simulator.codegen.emitter import Emitter
from nbgpu.simulator.codegen.table import UNEXPECTED, Operation, Unknown, find_operation, flatten, native_type
from nbgpu.simulator.state.poison import COMPUTED, PoisonCause, poison_from

LONGEST_IN_PLACE = 3  # In lines of IR.
COPIES = ("mov.f32", "mov.b32", "selp.f32")


def emit_operation(emitter: Emitter, operation: Operation, name: str) -> None:
    """`name` must tell apart all the operations that differ."""
    results, sources = flatten(emitter.operands[:1]), flatten(emitter.operands[1:])
    kinds = list(operation.sources)
    kinds += kinds[-1:] * (len(sources) - len(kinds)) * operation.repeats_last_source
    if len(sources) != len(kinds) or not 0 < len(results) <= len(operation.results):
        raise Unknown
    values = [emitter.read(operand, kind) for operand, kind in zip(sources, kinds)]
    poisons = [emitter.poison(operand, kind) for operand, kind in zip(sources, kinds)]
    compute = operation.compute
    if operation.with_any_nan and _with_nan_bits(emitter.routine).isdisjoint(emitter.instruction.writes):
        compute, name = operation.with_any_nan, f"{name}/any NaN"
    spread = operation.spread or (rules.of_pair(operation) if "x2" in emitter.instruction.opcode else None)
    for index, (result, kind) in enumerate(zip(results, operation.results)):
        own_name = f"{name}/{len(values)}/{index}"
        value = _compute(own_name, functools.partial(_nth, compute, index), native_type(kind), values)
        poison = _poison(own_name, spread, index, poisons, values)
        if may_divide_by_zero(emitter.instruction):
            undefined = poison_from(PoisonCause.DIVIDED_BY_ZERO, U64(emitter.pc)) | COMPUTED
            poison = rules.first_of([U64(0) if poison is None else poison, select(values[1] == 0, undefined, 0)])
        emitter.write(result, kind, value, poison)


@functools.lru_cache(maxsize=1)
def _with_nan_bits(routine: Routine) -> set[str]:
    """Returns the registers in which the bits of a NaN may come to be seen."""
    pending, copied_from = [], collections.defaultdict[str, list[str]](list)
    for instruction in routine.instructions:
        if instruction.opcode in COPIES and len(instruction.writes) == 1:
            copied_from[instruction.writes[0]] += instruction.reads
            continue
        with contextlib.suppress(*UNEXPECTED):
            if (operation := find_operation(instruction.opcode)) and operation.ignores_nan_bits:
                continue
        pending += instruction.reads
    for name in pending:
        pending += copied_from.pop(name, ())
    return set(pending)


def _nth(function: Callable[..., Any], index: int, *arguments: Any) -> Any:
    outcome = function(*arguments)
    return outcome[index] if isinstance(outcome, list) else outcome


def _compute(name: str, compute: Callable[..., Value], result: type[Value], values: Sequence[Value]) -> Value:
    body = current_body()
    if name not in body.module.definitions or any(value.text.isdigit() for value in values):
        start = len(body.lines)
        value = compute(*values).view(result)
        if len(body.lines) - start <= LONGEST_IN_PLACE:
            return value
        del body.lines[start:]
    return Function(name, list(map(type, values)), result, lambda *own: compute(*own).view(result), INLINE)(*values)


def _poison(
    name: str, spread: Callable[..., Any] | None, index: int, poisons: Sequence[U64 | None], values: Sequence[Value]
) -> U64 | None:
    present = [poison for poison in poisons if poison is not None]
    if not present:
        return None
    if spread is None:
        first, second, third = [*present, 0, 0][:3]
        return rules.spoil(first, second, rules.first_of(present[2:]) if len(present) > 3 else third)
    count, parameters = len(poisons), [U64] * len(poisons) + list(map(type, values))

    def by_rule(*arguments: Any) -> U64:
        own = [rules.within(poison, value.bits // 8) for poison, value in zip(arguments, arguments[count:])]
        return _nth(spread, index, own, *arguments[count:])

    def if_any(*arguments: Any) -> U64:
        with when(functools.reduce(operator.or_, arguments[:count]) != 0, unlikely=True):
            ret(Function(f"{name}/rule", parameters, U64, by_rule, RARE)(*arguments))
        return U64(0)

    checked = Function(f"{name}/poison", parameters, U64, if_any, INLINE)
    return checked(*(0 if item is None else item for item in poisons), *values)
