"""Keeps Triton's redundant loads from being reported as races.

Where a tensor has fewer elements than its program has threads, several threads load each element and only one of them
stores it. In `x[i] += 1` the others then race with that store, but they drop what they read. A barrier before such a
store changes no result, and leaves every other race to be found.
"""

from collections.abc import Callable, Iterable

from nbgpu.ptx.analysis.def_use import readers_of
from nbgpu.ptx.analysis.provenance import Provenance
from nbgpu.ptx.program import Function
from nbgpu.ptx.syntax import Immediate, Instruction, Symbol

THREAD_ARITHMETIC = ("mov", "and", "or", "shr", "bfe", "cvt", "shfl")


def with_barriers(ptx: str, kernel: Function, has_aliases: bool) -> str:
    """If the launch `has_aliases`, any store may be to the array that a load reads."""
    instructions, provenance = kernel.body.instructions, Provenance(kernel.body)
    readers = readers_of(instructions)

    def downstream(starts: Iterable[Instruction], passes: Callable[[Instruction], bool]) -> set[Instruction]:
        """Returns the instructions that use these results, directly or through others that `passes` accepts."""
        found: set[Instruction] = set()
        unvisited = list(starts)
        while unvisited:
            users = {user for name in unvisited.pop().writes for user in readers[name]} - found
            found |= users
            unvisited += filter(passes, users)
        return found

    # Triton guards such a store by testing that some bits of the thread's number are zero. For the top bits, LLVM
    # compares the whole number instead.
    thread_numbers = [item for item in instructions if Symbol("%tid.x") in item.operands]
    tests = downstream(thread_numbers, lambda item: item.family in THREAD_ARITHMETIC)
    owner_tests = [item for item in tests if item.opcode.startswith("setp.eq") and Immediate(0) in item.operands]
    owner_tests += [item for item in downstream(thread_numbers, lambda _: False) if item.opcode.startswith("setp.lt")]
    guarded = downstream(owner_tests, lambda item: item.opcode == "and.pred")
    owner_stores = {item for item in guarded if item.opcode.startswith("st.global")}
    # In a warp-specialized kernel, only some of the warps would come to the barrier.
    if not owner_stores or "setmaxnreg" in kernel.text:
        return ptx

    lines = set()
    for load in (item for item in instructions if item.opcode.startswith("ld.global")):
        effects = {item for item in downstream([load], lambda _: True) if not item.has_result or item.family == "atom"}
        if all(item in owner_stores or item.family == "bra" for item in effects):
            array, stores = provenance.of(load.operands[1]), effects & owner_stores
            lines |= {store.line for store in stores if has_aliases or provenance.of(store.operands[0]) & array}
    return "\n".join("bar.sync 0;" * (number in lines) + text for number, text in enumerate(ptx.split("\n"), 1))
