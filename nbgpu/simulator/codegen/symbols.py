"""The address that an operand stands for, in native code and in a helper alike."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nbgpu.ptx.syntax import Operand, Register, Symbol
from nbgpu.simulator import addresses
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.analysis.routine import Routine
from nbgpu.simulator.codegen.table import Unknown, native_type


class AddressForm(NamedTuple):
    is_shared: bool  # It counts from `SHARED_BASE`.
    is_narrow: bool  # It has 32 bits, and so wraps: the compiler may pair a negative base with a large offset.


def address_form(kernel: LinkedKernel, base: Operand | None, space: str) -> AddressForm:
    is_shared = space == "shared" or (isinstance(base, Symbol) and base.name in kernel.shared.addresses)
    return AddressForm(is_shared, is_shared or (isinstance(base, Register) and native_type(base.type).bits < 64))


def address_of(
    kernel: LinkedKernel, routine: Routine, name: str, frame: Callable[[], Any], variable: Callable[[int], Any]
) -> Any:
    """`frame` gives the start of the thread's, and `variable` the address of a module variable from its number."""
    if name in routine.spans:
        if (number := kernel.local_numbers[routine, name]) > addresses.FIELD_MASK:
            raise Unknown(f"more than {addresses.FIELD_MASK + 1:,} local arrays and parameters of functions")
        return addresses.local_address(number, frame(), routine.spans[name].start)
    if name in kernel.shared.addresses:
        return kernel.shared.addresses[name]
    if name in kernel.variables:
        return variable(list(kernel.variables).index(name))
    if name in kernel.program.functions:
        return addresses.function_address(name)
    for index, parameter in enumerate(kernel.function.parameters):
        if parameter.name == name:
            return addresses.middle_of(addresses.FIRST_PARAMETER + index) + kernel.function.parameter_offsets[index]
    raise Unknown(f"the special register `{name}`" if name.startswith("%") else f"the symbol `{name}`")
