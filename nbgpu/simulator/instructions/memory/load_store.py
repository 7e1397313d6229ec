"""Loads, stores, fences and hints."""

from nbgpu.native import U64, load, when
from nbgpu.ptx.syntax import Symbol
from nbgpu.simulator.analysis.registers import reads_argument
from nbgpu.simulator.codegen.accesses import begin_access, emit_load, emit_store
from nbgpu.simulator.codegen.emitter import Emitter
from nbgpu.simulator.codegen.table import Unknown, address_operand, emitted, flatten, native_type
from nbgpu.simulator.engine import waits
from nbgpu.simulator.instructions.memory.modes import MODIFIERS, mode_of
from nbgpu.simulator.state.access import AccessType, Mode
from nbgpu.simulator.state.instrumentation import Fence

VALUE = r"\.([bus](?:8|16|32|64)|f16|f32|f64|b128)"


@emitted(rf"ldu?{MODIFIERS}{VALUE}")
def load_value(emitter: Emitter, kind: str) -> None:
    opcode, results = emitter.instruction.decoded, flatten(emitter.operands[:1])
    operand = address_operand(emitter.operands[1])
    if len(results) != opcode.vector:
        raise Unknown
    if (start := _argument_offset(emitter)) is not None:
        for index, result in enumerate(results):
            place = emitter.launch.arguments.data + (start + index * opcode.element_bytes)
            emitter.write(result, kind, load(native_type(kind), place, is_constant=True))
        return
    used = sum(emitter.is_used(result) << index for index, result in enumerate(results)) if results[1:] else 1
    access = AccessType(mode_of(opcode) | Mode.IS_USED, opcode.width, opcode.element_bytes, used)
    address = begin_access(emitter, operand, access)
    for result, (value, poison) in zip(results, emit_load(emitter, operand, address, access)):
        emitter.write(result, kind, value, poison)


def _argument_offset(emitter: Emitter) -> int | None:
    """Returns where among the packed arguments a load of a kernel's parameter starts, if it is in bounds."""
    function, instruction = emitter.routine.function, emitter.instruction
    if not (reads_argument(function, instruction) and instruction.address):
        return None
    base, offset, _ = instruction.address
    index = [Symbol(parameter.name) for parameter in function.parameters].index(base)  # type: ignore[arg-type]
    is_inside = 0 <= offset <= function.parameters[index].size_bytes - instruction.decoded.width
    return function.parameter_offsets[index] + offset if is_inside else None


@emitted(rf"ld\.selected{MODIFIERS}{VALUE}")
def observe_selected(emitter: Emitter, kind: str) -> None:
    """Not PTX. It repeats an unobserved load, for the plugins, in the threads that turn out to use its value."""
    width, operand = emitter.instruction.decoded.width, address_operand(emitter.operands[0])
    access = AccessType(Mode.TRUSTED, width, width)
    address = begin_access(emitter, operand, access)
    with when(emitter.read(emitter.operands[1], "pred")):
        emit_load(emitter, operand, address, access)


@emitted(rf"st{MODIFIERS}{VALUE}")
def store_value(emitter: Emitter, kind: str) -> None:
    opcode, sources = emitter.instruction.decoded, flatten(emitter.operands[1:2])
    if len(sources) != opcode.vector:
        raise Unknown
    operand = address_operand(emitter.operands[0])
    access = AccessType(mode_of(opcode), opcode.width, opcode.element_bytes)
    address = begin_access(emitter, operand, access)
    values, poisons = [emitter.read(item, kind) for item in sources], [emitter.poison(item, kind) for item in sources]
    emit_store(emitter, operand, address, access, values, poisons)


@emitted(r"fence\.(?:acquire|release)\.sync_restrict::shared::\w+\.cluster")
@emitted(
    r"membar\.(?:cta|gl|sys)|fence(?:\.sc|\.acq_rel|\.acquire|\.release)?\.(?:cta|cluster|gpu|sys)(?:\.sc|\.acq_rel)?"
)
# Code that runs on hardware often has none of these, so none is demanded. But they make relaxed signals count.
@emitted(r"tcgen05\.fence::(?:before|after)_thread_sync")
def fence(emitter: Emitter) -> None:
    waits.fence(emitter.thread, Fence.BLOCK if emitter.instruction.decoded.scope == "cta" else Fence.WIDE)


@emitted(r"fence\.proxy\.async(?:\.shared::\w+|::generic\.\w+\.sync_restrict::shared::\w+\.cluster)?")
def proxy_fence(emitter: Emitter) -> None:
    waits.fence(emitter.thread, Fence.ASYNC_PROXY)


@emitted(r"fence\.mbarrier_init\.release\.cluster")
def initialization_fence(emitter: Emitter) -> None:
    waits.fence(emitter.thread, Fence.MBARRIER_INIT)


@emitted(r"fence\.proxy\.(?:alias|async\.global|tensormap::generic\..*)")
@emitted(r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32")  # Simulated registers never run out.
@emitted(r"prefetchu?(?:\.global|\.local)?\.L[12](?:::\w+)?|prefetch(?:\.const|\.param)?\.tensormap")
@emitted(r"cp\.async\.bulk\.prefetch\..*|pmevent(?:\.mask)?|applypriority\..*|griddepcontrol\.\w+")
def hint(emitter: Emitter) -> None:
    pass


@emitted(r"createpolicy\..*")
def cache_policy(emitter: Emitter) -> None:
    emitter.write(emitter.operands[0], "b64", U64(0))
