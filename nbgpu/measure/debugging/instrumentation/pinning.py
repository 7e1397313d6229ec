"""Has the compiler keep the user's variables in memory.

Even a `-G` build drops a value that nothing uses, and narrows a `bool` to a condition that its debug information loses
track of. It does neither once the variable's address has been taken. So the source is compiled again with a call that
takes it after each declaration, and those calls are then taken out of the PTX.

A `-G` build does not describe a function's shared arrays at all. So each also gets a local pointer to its type.
"""

import collections
import re
from collections.abc import Callable, Collection, Mapping

from nbgpu.compiler.build import CppBuild
from nbgpu.compiler.dwarf import DebugInfo
from nbgpu.compiler.source import TOKEN
from nbgpu.compiler.unit import MAIN_FILE
from nbgpu.errors import CompileError
from nbgpu.measure.debugging.instrumentation.declared import CLOSERS, OPENERS, declared_in, outermost
from nbgpu.measure.debugging.instrumentation.listing import Listing
from nbgpu.ptx.analysis.provenance import stack_offset
from nbgpu.ptx.opcode import type_bytes
from nbgpu.ptx.program import Function, Program
from nbgpu.ptx.syntax import Address, Register
from nbgpu.simulator.analysis.routine import Call

PIN = "__nbgpu_pin"
TYPE_OF_SHARED = "__nbgpu_shared_"  # Before the name of a shared array.
DEFINITION = f"""#ifndef NBGPU_HAS_PIN
#define NBGPU_HAS_PIN
extern "C" __device__ void __nbgpu_escape(const volatile void*);
extern "C" constexpr __device__ void {PIN}(const volatile void* __address) {{
  if (!__builtin_is_constant_evaluated()) __nbgpu_escape(__address);
}}
#endif
"""
DECLARATOR = re.compile(r"(\w+|[*>,]) \w+ [=;,(){:]")
MOST_ATTEMPTS = 6


def pinned_build(build: CppBuild, functions_in: Callable[[Program], list[Function]]) -> DebugInfo:
    """One compilation will do, unless it shows variables that the guess missed, such as a header's.

    A macro may hide some of the syntax. A line that then does not compile goes without guesses, and next without calls.
    """
    wanted, info = collections.defaultdict[str, set[tuple[int, str]]](set), None
    failures = collections.Counter[int]()  # By line.
    for _ in range(MOST_ATTEMPTS):
        try:
            info = build.describe_edited(lambda key, text: _with_pins(text, wanted[key], key == MAIN_FILE, failures))
        except CompileError as error:
            failures.update(set(map(int, re.findall(r", line (\d+):", str(error)))))
            continue
        if not _add_missed(wanted, build, info, functions_in(info.program)):
            break
    return info or build.debug_info


def _add_missed(
    wanted: dict[str, set[tuple[int, str]]], build: CppBuild, info: DebugInfo, functions: list[Function]
) -> bool:
    """Says whether it has added any. If none of them can be pinned, the next compilation comes from the cache."""
    count = sum(map(len, wanted.values()))
    for function in functions:
        for file, line, name in info.outside_memory(function.name):
            if key := build.unit.name_of(function.files.get(file, "")):
                wanted[key].add((line, name))
    return sum(map(len, wanted.values())) > count


def _with_pins(text: str, wanted: Collection[tuple[int, str]], guesses: bool, failures: Mapping[int, int]) -> str:
    """`wanted` has the line and the name of each variable, besides those that it `guesses`. No line moves."""
    matches = [match for match in TOKEN.finditer(text) if not match["comment"]] if wanted or guesses else []
    words, openers, line, position = [match[0] for match in matches], [-1], 1, 0
    guessed, left = dict(declared_in(words) if guesses else ()), set(wanted)
    additions = collections.defaultdict[int, str](str)
    for index, (word, match) in enumerate(zip(words, matches)):
        line, position = line + text.count("\n", position, match.start()), match.start()
        if word in OPENERS:
            openers.append(index)
        elif word in CLOSERS and openers[1:]:
            openers.pop()
        elif (index in guessed or (line, word) in left) and (found := _place_for_pin(words, index, openers[-1])):
            end, is_described = matches[found[0]].end(), (line, word) in left
            if failures.get(line + text.count("\n", position, end), 0) > is_described:
                continue
            if guessed.get(index):
                additions[end] += f" decltype({word})* {TYPE_OF_SHARED}{word};"
            elif DECLARATOR.fullmatch(" ".join(words[index - 1 : index + 2])):
                left.discard((line, word))
                additions[end] += f" {PIN}((const volatile void*)__builtin_addressof({word})){found[1]}"
    for end in sorted(additions, reverse=True):
        text = text[:end] + additions[end] + text[end:]
    return f"{DEFINITION}#line 1\n{text}" if additions else text


def _place_for_pin(words: list[str], name: int, opener: int) -> tuple[int, str] | None:
    """Returns the word after which the call can stand, and what must follow the call."""
    end = next(outermost(words, name, (";", *CLOSERS)), None)
    if end is None or opener < 1:
        return None
    if words[opener] == "{":
        return (end, ";") if words[end] == ";" else None
    if words[end] == ";":  # The start of a `for` or an `if`, whose condition comes next.
        return (end, ",") if words[opener - 1] in ("for", "if") and words[end + 1] != ";" else None
    # A parameter, or the variable of a range-based `for`.
    is_loop = words[opener - 1] in ("for", "if", "while")
    body = end + 1 if is_loop else next(outermost(words, end + 1, ("{", ";", ":", *CLOSERS)), end)
    return (body, ";") if words[body : body + 1] == ["{"] else None


def remove_pins(listing: Listing) -> None:
    """A pinned number is then read from a register again, which is quicker. Its stores stay."""
    instructions, pinned = listing.instructions, set[int]()
    readers = collections.Counter(name for instruction in instructions for name in instruction.reads)
    for index, instruction in enumerate(instructions):
        if instruction.family == "call" and Call.of(instruction).name == PIN:
            listing.removed |= {index - 1, index}  # With the store of its argument.
            address = instructions[index - 1].operands[1]
            if isinstance(address, Register) and (definition := listing.sole_definition(address)) is not None:
                readers[address.name] -= 1
                if (offset := stack_offset(instructions[definition])) is not None:
                    pinned.add(offset)
    pinned -= {stack_offset(item) for item in instructions if any(readers[name] for name in item.writes)}
    accesses = collections.defaultdict[int, list[int]](list)
    for index, instruction in enumerate(instructions):
        match instruction.family, instruction.decoded.space, instruction.decoded.order, instruction.address:
            case "ld" | "st", "", "weak", Address(Register("%SP"), offset) as address:
                local = Address(Register("%SPL", "b64"), offset)
                operands = (local if operand == address else operand for operand in instruction.operands)
                instructions[index] = listing.new(index, instruction.opcode.replace(".", ".local.", 1), *operands)
                accesses[offset].append(index)
            case _, _, _, Address(Register("%SP"), offset):
                pinned.discard(offset)
    for offset in sorted(pinned):
        _read_from_register(listing, accesses[offset])


def _read_from_register(listing: Listing, accesses: list[int]) -> None:
    instructions = [listing.instructions[index] for index in accesses]
    values = [item.operands[item.family == "st"] for item in instructions]
    sizes = {item.decoded.width for item in instructions} | {item.decoded.element_bytes for item in instructions}
    sizes |= {type_bytes(item.type) or 0 for item in values if isinstance(item, Register)}
    if len(sizes) != 1 or any(item.guard for item in instructions):
        return
    register = listing.new_register(f"b{8 * sizes.pop()}")
    for index, instruction, value in zip(accesses, instructions, values):
        opcode = f"mov.{register.type}"
        if instruction.family == "st":
            listing.after[index].append(listing.new(index, opcode, register, value))
        else:
            listing.instructions[index] = listing.new(index, opcode, value, register)
