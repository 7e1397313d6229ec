"""Calls and returns. A thread's registers and its local memory are each a stack of frames."""

from nbgpu.native import U32, U64, Bool, Field, Record, function, ret, when
from nbgpu.native.c_library import memset
from nbgpu.simulator.analysis.linking import MOST_CALL_DEPTH
from nbgpu.simulator.state.records import Thread


class Link(Record):
    """The first words of a callee's registers."""

    registers = Field(U64)
    routine = Field(U32)
    base = Field(U32)
    frame = Field(U32)
    position = Field(U32)
    resume_point = Field(U32)


@function
def clear_frame(thread: Thread, start: U32, size_bytes: U32) -> None:
    stacks = thread.launch.stacks
    for plane in (stacks.data, stacks.validity):
        memset(plane + thread.stack_offset + start, 0, size_bytes)


def call_registers(thread: Thread) -> U64:
    """Returns where the registers of a thread's outermost call start."""
    return thread.launch.call_registers + thread.launch.call_words * thread.number * 8


@function
def push_frame(thread: Thread, registers: U64, words: U32, frame: U32, frame_bytes: U32) -> Bool:
    """Makes a callee's frames, which start at `registers` and `frame`. Returns False if they do not fit."""
    launch = thread.launch
    registers_end = call_registers(thread) + launch.call_words * 8
    fits = (registers + U64(words) * 8 <= registers_end) & (launch.stack_bytes >= frame + frame_bytes)
    with when(~fits | (thread.depth >= MOST_CALL_DEPTH), unlikely=True):
        ret(Bool(False))
    link = Link(registers)
    link.registers, link.routine, link.base, link.frame = thread.registers, thread.routine, thread.base, thread.frame
    thread.registers, thread.frame, thread.depth = registers, frame, thread.depth + 1
    clear_frame(thread, frame, frame_bytes)
    return Bool(True)


@function
def enter(thread: Thread, routine: U32, base: U32, return_position: U32, return_point: U32) -> None:
    link, warp = Link(thread.registers), thread.warp
    link.position, link.resume_point = return_position, return_point
    thread.routine, thread.base = routine, base
    warp.positions[thread.lane], warp.resume_points[thread.lane] = base * 2, 0


@function
def leave(thread: Thread) -> None:
    link, warp = Link(thread.registers), thread.warp
    thread.registers, thread.routine, thread.base, thread.frame = link.registers, link.routine, link.base, link.frame
    thread.depth -= 1
    warp.positions[thread.lane], warp.resume_points[thread.lane] = link.position, link.resume_point
