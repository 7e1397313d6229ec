import pytest

import nbgpu
from nbgpu.ptx.program import parse
from nbgpu.ptx.syntax import Address, Immediate, Register, Symbol, Vector
from nbgpu.ptx.variables import initial_values

TEXT = """.version 8.0
.target sm_80, debug
.address_size 64
.global .align 8 .u64 table[3] = {generic(other)+8, 0x10, -1}; /* a comment
that goes on */
.visible .entry k(.param .u8 a, .param .u64 .ptr .align 1 b, .param .align 16 .b8 c[20]) .maxntid 128, 1, 1
{
  .reg .b32 %r<3>; .reg .pred p;
  .loc 1 7 2
  .loc 2 30 1, function_name $name, inlined_at 1 7 2
  @!p ld.global.v2.b32 {%r1, _}, [%r2+-4];  // ; {
  { .reg .b32 %r1; again: add.f32 %r1, 0f3F800000, -1.5e0; bra again; }
}
.file 1 "C:\\\\work//a.cu"
.file 2 "b.h"
"""


def test_outline():
    program = parse(TEXT)
    assert program.target == "sm_80"
    assert program.functions["k"].parameter_offsets == [0, 8, 16, 36]
    assert program.functions["k"].directives == {"maxntid": (128, 1, 1)}
    assert initial_values(program.variables["table"]) == [(Symbol("other", 8), 0), 16, 2**64 - 1]


def test_instructions_keep_their_lines_and_scopes():
    load, add, branch = parse(TEXT).functions["k"].body.instructions
    assert (load.line, load.trace) == (11, (("b.h", 30), ("C:\\work//a.cu", 7)))
    assert load.guard == Register("p", "pred", negated=True)
    assert load.operands == (Vector((Register("%r1", "b32"), Symbol("_"))), Address(Register("%r2", "b32"), -4))
    assert add.operands == (Register("%r1@1", "b32"), Immediate(0x3F800000, 4), Immediate(-1.5))
    assert branch.operands == (Symbol("again@1"),)


@pytest.mark.parametrize(("text", "line"), [("\n\nhello", 3), (".entry k() {\n ret;", 1), ("\n.global x;", 2)])
def test_other_text_is_refused_by_line(text, line):
    with pytest.raises(nbgpu.CompileError) as caught:
        parse(text)
    assert caught.value.line == line
