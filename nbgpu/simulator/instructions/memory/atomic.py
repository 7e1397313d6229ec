"""Atomic read-modify-write instructions."""

from collections.abc import Callable
from typing import Any

from nbgpu.native import Bool, Value, select
from nbgpu.simulator.codegen.accesses import begin_access, emit_update
from nbgpu.simulator.codegen.emitter import Emitter
from nbgpu.simulator.codegen.table import Unknown, address_operand, emitted, find_operation, flatten, native_type
from nbgpu.simulator.instructions.memory.modes import MODIFIERS, mode_of
from nbgpu.simulator.state.access import AccessType, Mode
from nbgpu.simulator.state.poison import Use

OWN_UPDATES: dict[str, Callable[..., Any]] = {
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: new,
    "inc": lambda old, limit: select(old >= limit, 0, old + 1),
    "dec": lambda old, limit: select((old == 0) | (old > limit), limit, old - 1),
}


def update_function(name: str, kind: str) -> Callable[..., Any]:
    """Returns what makes the new value from the old one and the operands. `kind` may end in `.ftz`."""
    if name in OWN_UPDATES:
        return OWN_UPDATES[name]
    kind, _, flushes = kind.partition(".")
    opcode = ".".join(filter(None, (name, flushes, f"b{kind[1:]}" if name in ("and", "or", "xor") else kind)))
    if not (operation := find_operation(opcode)):
        raise Unknown
    return lambda old, operand: operation.compute(old, operand).view(type(old))


@emitted(
    rf"(atom|red){MODIFIERS}\.(add|min|max|and|or|xor|exch|cas|inc|dec){MODIFIERS}\.([bus](?:16|32|64)|b128|"
    rf"f32|f64|b?f16(?:x2)?){MODIFIERS}"
)
def atomic(emitter: Emitter, family: str, name: str, kind: str) -> None:
    opcode, update = emitter.instruction.decoded, update_function(name, kind)
    results = flatten(emitter.operands[:1]) if family == "atom" else []
    operand, *sources = emitter.operands[family == "atom" :]
    sources = flatten(sources[: 2 if name == "cas" else 1])
    if len(sources) != opcode.vector + (name == "cas"):
        raise Unknown
    mode = mode_of(opcode, "volatile") | (Mode.IS_USED if any(map(emitter.is_used, results)) else Mode.READS)
    access = AccessType(mode | Mode.COMPARES if name == "cas" else mode, opcode.width, opcode.element_bytes)
    address = begin_access(emitter, address_operand(operand), access)
    operands = [emitter.demand(source, kind, Use.GOES_INTO_AN_ATOMIC) for source in sources]
    per_element = [operands] if name == "cas" else [[value] for value in operands]

    def updated(old: Any, is_global: Bool, *own: Any) -> Any:
        if kind != "f32" or name in OWN_UPDATES:
            return update(old, *own)
        # Only global memory's float32 adder flushes subnormals.
        return select(is_global, update_function(name, "f32.ftz")(old, *own), update(old, *own))

    def update_all(olds: list[Any], is_global: Bool) -> tuple[list[Value], Bool]:
        news = [updated(old.view(native_type(kind)), is_global, *own) for old, own in zip(olds, per_element)]
        return news, olds[0] == operands[0] if name == "cas" else Bool(True)

    use = 0 if name == "exch" else Use.IS_UPDATED_BY_AN_ATOMIC
    found = emit_update(emitter, address_operand(operand), address, access, update_all, use)
    for result, (old, poison) in zip(results, found):
        emitter.write(result, kind, old, poison)
