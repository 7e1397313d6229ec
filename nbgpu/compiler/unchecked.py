"""Decides whether unguarded launches may run a second build, made without the comments that check tensors' indices.

Those comments cost no instructions, but the optimizer unrolls and hoists less around them. A build without them is as
fast as strides written by hand. It must give the very same numbers as the build that the simulator and the guards run,
and what could differ is which multiplications are fused with an addition. So it serves only where there is no choice.
"""

import collections
import re

from nbgpu.compiler.assembler import Binary
from nbgpu.ptx import indices
from nbgpu.ptx.analysis.provenance import Provenance, Root
from nbgpu.ptx.program import Function, Program
from nbgpu.ptx.syntax import registers_in

FLAG = "-DNBGPU_UNCHECKED_INDICES"
FLOAT_ARITHMETIC = re.compile(r"\b(?:mul|fma|div|rcp|r?sqrt|ex2|lg2|sin|cos|tanh)(?:\.\w+)*\.b?f\d+(?:x2)?\b")
FUSIBLE_PRODUCT = re.compile(r"mul(\.ftz|\.sat)*\.b?f\d+(x2)?")  # With a rounding mode, it is never fused.
ADDENDS = {"add": slice(1, 3), "sub": slice(1, 3), "fma": slice(3, 4)}
COPIES = ("mov", "neg", "selp")


def is_worth_trying(checked: Program) -> bool:
    return indices.OPCODE in checked.text and not any(map(_adds_a_rounded_product, checked.functions.values()))


def can_stand_in(unchecked: Binary, checked: Binary) -> bool:
    is_alike = _interface(unchecked) == _interface(checked)
    return is_alike and not any(map(_adds_a_rounded_product, unchecked.program.functions.values()))


def _interface(binary: Binary) -> object:
    """Guarded copies share the plain program's variables, and are launched with its shared memory."""
    program = binary.program
    return (
        {name: item.declaration for name, item in program.variables.items()},
        {name: item.shared_bytes for name, item in binary.resources.items()},
        {name: set(FLOAT_ARITHMETIC.findall(item.text)) for name, item in program.functions.items()},
    )


def _adds_a_rounded_product(function: Function) -> bool:
    """Another build might fuse that product instead: as it may either of `a * b + c * d`, or one that is stored."""
    if not any(map(FUSIBLE_PRODUCT.fullmatch, FLOAT_ARITHMETIC.findall(function.text))):
        return False
    instructions, provenance = function.body.instructions, Provenance(function.body)
    copies: dict[str | Root, list[str | Root]] = collections.defaultdict(list)  # Where a register or array is copied.
    addends: set[str | Root] = set()
    for item in instructions:
        if item.family in COPIES or item.family == "st":
            for name in item.reads:
                copies[name] += item.writes or provenance.of(item.address)
        elif item.family == "ld":
            for root in provenance.of(item.address):
                copies[root] += item.writes
        elif item.family in ADDENDS:
            addends.update(name for operand in item.operands[ADDENDS[item.family]] for name in registers_in(operand))
    products: list[str | Root] = [
        name for item in instructions if FUSIBLE_PRODUCT.fullmatch(item.opcode) for name in item.writes
    ]
    for product in products:
        products += copies.pop(product, ())
    return not addends.isdisjoint(products)
