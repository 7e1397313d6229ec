"""Small pieces of PTX that all guards share. Their registers begin with `%g_`, and are declared once in a function."""

from nbgpu.ptx.opcode import type_bytes
from nbgpu.ptx.syntax import Address, Immediate, Operand, Register, Symbol, Vector


def spell(operand: Operand | None) -> str:
    match operand:
        case Register(name, _, negated):
            return "!" * negated + name.partition("@")[0]
        case Symbol(name, offset):
            return name.partition("@")[0] + f"+{offset}" * bool(offset)
        case Immediate(value, 0):
            return str(value)
        case Immediate(int(bits), size_bytes):
            return f"0f{bits:08x}" if size_bytes == 4 else f"0d{bits:016x}"
        case Vector(items, "("):
            return f"({', '.join(map(spell, items))})"
    return "0"


def predicated(guard: Register | None) -> str:
    """Returns what goes before an instruction that has this guard."""
    return f"@{spell(guard)} " if guard else ""


def opposite(predicate: Register) -> str:
    return spell(predicate._replace(negated=not predicate.negated))


def is_narrow(operand: Operand | None) -> bool:
    return isinstance(operand, Register) and type_bytes(operand.type) == 4


def load_address(address: Address, space: str) -> str:
    """Leaves the address in `%g_address`. One of 32 bits wraps, and keeps its sign."""
    base, offset, _ = address
    if is_narrow(base):
        return f"add.s32 %g_word, {spell(base)}, {offset}; cvt.s64.s32 %g_address, %g_word;\n"
    narrowed = "cvt.u32.u64 %g_word, %g_address; cvt.s64.s32 %g_address, %g_word;" * (space == "shared")
    return f"mov.u64 %g_address, {spell(base)}; add.s64 %g_address, %g_address, {offset}; {narrowed}\n"


def call(function: str, arguments: list[str], results: list[str]) -> str:
    """Calls a function whose arguments and results are all 64-bit words."""
    names = [f"nbgpu_argument_{index}" for index in range(len(arguments))]
    stores = "".join(f".param .b64 {name}; st.param.b64 [{name}], {value}; " for name, value in zip(names, arguments))
    kind = ".align 16 .b8 nbgpu_result[16]" if results[1:] else ".b64 nbgpu_result"
    declared, wanted = (f".param {kind};", "(nbgpu_result),") if results else ("", "")
    loads = "".join(f"ld.param.b64 {name}, [nbgpu_result+{8 * index}]; " for index, name in enumerate(results))
    return f"{{ {stores}{declared} call {wanted} {function}, ({', '.join(names)}); {loads}}}\n"
