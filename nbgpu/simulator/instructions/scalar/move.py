"""Moves between registers."""

from nbgpu.native import U64, Value
from nbgpu.ptx.syntax import Vector
from nbgpu.simulator.codegen.emitter import Emitter
from nbgpu.simulator.codegen.operations import emit_operation
from nbgpu.simulator.codegen.poison import Poisons, first_of, with_flags
from nbgpu.simulator.codegen.table import Operation, emitted, flatten
from nbgpu.simulator.instructions.scalar.packing import pack, unpack
from nbgpu.simulator.state.poison import ALL_BYTES


def copy(emitter: Emitter, kind: str) -> None:
    results, sources = flatten(emitter.operands[:1]), flatten(emitter.operands[1:])
    values = [(emitter.read(source, kind), emitter.poison(source, kind)) for source in sources]
    for result, (value, poison) in zip(results, values, strict=True):
        emitter.write(result, kind, value, poison)


@emitted(r"mov(?:\.v([24]))?\.(pred|[busf]\d+)")
def move(emitter: Emitter, vector_size: str, kind: str) -> None:
    result, source = emitter.operands
    vector = result if isinstance(result, Vector) else source
    if vector_size or not isinstance(vector, Vector):
        copy(emitter, kind)
        return
    count = len(vector.items)
    part_bytes = int(kind[1:]) // count // 8
    part, shifts = f"b{8 * part_bytes}", [min(index * part_bytes, 7) for index in range(count)]

    def split_poison(poisons: Poisons, value: Value) -> list[U64]:
        return [with_flags(poisons[0], poisons[0] >> shift & (1 << min(part_bytes, 8 - shift)) - 1) for shift in shifts]

    def join_poison(poisons: Poisons, *values: Value) -> U64:
        flags = U64(0)
        for poison, shift in zip(poisons, shifts):
            flags |= (poison & ALL_BYTES) << shift
        return with_flags(first_of(poisons), flags & ALL_BYTES)

    if vector is result:
        splitting = Operation(lambda value: unpack(value, part), [part] * count, [kind], split_poison)
        emit_operation(emitter, splitting, f"unpack.{part}.{kind}")
    else:
        joining = Operation(lambda *parts: pack(parts), [kind], [part] * count, join_poison)
        emit_operation(emitter, joining, f"pack.{kind}")
