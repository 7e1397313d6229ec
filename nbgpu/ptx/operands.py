"""Parses an instruction's operands."""

import re
from collections.abc import Callable

from nbgpu.ptx.syntax import Address, Immediate, Operand, Register, Symbol, Vector, malformed

NAME = r"[A-Za-z_$%][\w$]*"
TOKEN = re.compile(rf"{NAME}(?:\.\w+)?|(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][-+]?\d+)?|\d\w*|\S", re.ASCII)
NUMBERS: list[tuple[re.Pattern[str], Callable[[str], Immediate]]] = [
    (re.compile(r"(0|[1-9]\d{0,19})U?"), lambda digits: Immediate(int(digits))),
    (re.compile(r"0[fF]([0-9a-fA-F]{8})"), lambda digits: Immediate(int(digits, 16), 4)),
    (re.compile(r"0[dD]([0-9a-fA-F]{16})"), lambda digits: Immediate(int(digits, 16), 8)),
    (re.compile(r"0[xX]([0-9a-fA-F]+)U?"), lambda digits: Immediate(int(digits, 16))),
    (re.compile(r"0[bB]([01]+)U?"), lambda digits: Immediate(int(digits, 2))),
    (re.compile(r"0([0-7]+)U?"), lambda digits: Immediate(int(digits, 8))),
    (re.compile(r"((?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][-+]?\d+)?)"), lambda digits: Immediate(float(digits))),
]
CLOSERS = {"{": "}", "(": ")", "[": "]"}
MAX_NESTING = 16

Resolve = Callable[[str], Register | Symbol]


def parse_operands(text: str, resolve: Resolve, line: int) -> tuple[Operand, ...]:
    """`resolve` says what a name means where the text stands."""
    return _OperandParser(text, resolve, line).sequence("", 0)


class _OperandParser:
    """Reads operands by recursive descent."""

    def __init__(self, text: str, resolve: Resolve, line: int) -> None:
        self.tokens = ["", *reversed(TOKEN.findall(text))]  # A stack, with the end of the text at the bottom.
        self.resolve = resolve
        self.line = line

    def accept(self, token: str) -> bool:
        if self.tokens[-1] != token:
            return False
        self.tokens.pop()
        return True

    def sequence(self, closer: str, depth: int) -> tuple[Operand, ...]:
        items: list[Operand] = []
        while not self.accept(closer):
            if items and not self.accept(","):
                raise malformed(f"expected a comma, not {self.tokens[-1] or 'the end'!r}", self.line)
            item = self.sum(depth)
            items.append(Vector((item, self.sum(depth)), "|") if self.accept("|") else item)
        return tuple(items)

    def sum(self, depth: int) -> Operand:
        total = self.term(depth)
        while self.tokens[-1] in ("+", "-"):
            self.accept("+")
            match total, self.term(depth):
                case Immediate(int(left), 0), Immediate(int(right), 0):
                    total = Immediate(left + right)
                case Symbol(name, left), Immediate(int(right), 0):
                    total = Symbol(name, left + right)
                case Register() as base, Immediate(int(right), 0):
                    total = Address(base, right)
                case Address(base, left), Immediate(int(right), 0):
                    total = Address(base, left + right)
                case _:
                    raise malformed("only a whole number can be added to an operand", self.line)
        return total

    def term(self, depth: int) -> Operand:
        token = self.tokens.pop()
        if depth > MAX_NESTING:
            raise malformed(f"operands nest more than {MAX_NESTING} deep", self.line)
        if token == "[":
            return self.address(self.sequence("]", depth + 1))
        if token in CLOSERS:
            return Vector(self.sequence(CLOSERS[token], depth + 1), token)
        if token in ("-", "!", "~"):
            return self.negate(token, self.term(depth + 1))
        if re.match(NAME, token):
            return self.resolve(token)
        for pattern, convert in NUMBERS:
            if match := pattern.fullmatch(token):
                return convert(match[1])
        raise malformed(f"expected an operand, not {token[:40] or 'the end'!r}", self.line)

    def negate(self, sign: str, operand: Operand) -> Operand:
        match sign, operand:
            case "!", Register():
                return operand._replace(negated=not operand.negated)
            case "-", Immediate(value, 0):
                return Immediate(-value)
            case "-", Immediate(int(bits), size):
                return Immediate(bits ^ 1 << 8 * size - 1, size)
            case "~", Immediate(int(value), 0):
                return Immediate(~value)
        raise malformed(f"`{sign}` cannot stand before this operand", self.line)

    def address(self, items: tuple[Operand, ...]) -> Address:
        match items[:1]:
            case [Register() as base]:
                return Address(base, 0, items[1:])
            case [Symbol(name, offset)]:
                return Address(Symbol(name), offset, items[1:])
            case [Immediate(int(offset), 0)]:
                return Address(None, offset, items[1:])
            case [Address(base, offset)]:
                return Address(base, offset, items[1:])
        raise malformed("expected an address in the brackets", self.line)
