"""Gathers the simulator's accesses into the requests that warps make."""

import enum
import re
from collections.abc import Sequence
from typing import Any

from nbgpu.info import Info
from nbgpu.measure.profiling.costs import Banking
from nbgpu.native import (
    S64,
    U32,
    U64,
    Field,
    Function,
    Inline,
    Record,
    count,
    function,
    load,
    ret,
    select,
    when,
)
from nbgpu.native.c_library import memset
from nbgpu.ptx.syntax import Immediate, Instruction
from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.engine.plugin import Plugin
from nbgpu.simulator.libc.output import Silence
from nbgpu.simulator.state.access import Mode, Space
from nbgpu.simulator.state.instrumentation import instrumentation
from nbgpu.simulator.state.records import ALL_LANES, Block, Launch, Thread, Warp
from nbgpu.sizes import SECTOR_SHIFT, WARP_SIZE

BY_LANE = re.compile(r"(ldu?|st|atom|red|ldmatrix|stmatrix|cp\.async\.c[ag])\.(?!async|bulk)")
AS_LDMATRIX = re.compile(r"wmma\.load\.[ab]\..*\bb?f16\b")  # From shared memory.
BOOKKEEPING = re.compile(r"call|.*\.param\b|(cp\.async\.)?mbarrier|clusterlaunchcontrol")
ADDS_WORDS = re.compile(r"(atom|red)\..*\badd\..*\b[us]32")
SPACES = (Space.GLOBAL, Space.SHARED, Space.LOCAL)


class Style(enum.Enum):
    BY_LANE = enum.auto()  # Each lane has an address of its own.
    TILE = enum.auto()  # A tile moves, at the bidding of a thread or a warp.
    BOOKKEEPING = enum.auto()


class Request(Record):
    """One warp's accesses to one space, in one running of one instruction. Of a tile, it holds up to 32 sectors."""

    pc = Field(U32)
    space = Field(U32)
    mode = Field(U32)
    width = Field(U32)
    lanes = Field(U32)
    continues = Field(U32)  # The same running made the request before.
    storage = Field(U64)  # These three are of the first array that it touched.
    region_start = Field(U64)
    array_offset = Field(U64)  # For shared memory: where that array starts.
    warp = Field(U64)
    visit = Field(U64)
    block = Field(U64)
    number = Field(U64)  # Among all the launch's requests.
    weight = Field(U64)  # These three are its warp's: see `WarpLoops`.
    skipped = Field(U64)
    is_traced = Field(U32)
    offsets = Inline(S64, WARP_SIZE)


class Requests(Record):
    """Starts the state of a `RequestPlugin`."""

    open = Inline(Request, len(SPACES))
    visit = Field(U64)  # Counts the groups that have run.
    count = Field(U64)


def style_of(instruction: Instruction, space: int) -> Style:
    opcode = instruction.opcode
    if BOOKKEEPING.match(opcode):
        return Style.BOOKKEEPING
    is_by_lane = BY_LANE.match(opcode) or (space == Space.SHARED and AS_LDMATRIX.match(opcode))
    return Style.BY_LANE if is_by_lane else Style.TILE


def banking_of(instruction: Instruction, mode: Mode, width: int, info: Info) -> Banking:
    if Mode.ATOMIC not in mode:
        return Banking(width, pairs=instruction.family == "ld")
    # From sm_80 on, the lanes that add 1 to a word are counted, and the count is added once.
    counts_lanes = bool(ADDS_WORDS.match(instruction.opcode)) and instruction.operands[-1] == Immediate(1)
    return Banking(width, shares=counts_lanes and Mode.IS_USED not in mode and info.compute >= (8, 0))


def offset_in_owner(thread: Thread) -> U64:
    """Returns where the access falls in its buffer, in its block's shared memory or in its thread's stack."""
    access = thread.launch.access
    owner = Block(select(access.space == Space.SHARED, access.owner, U64(thread.block)))
    local_start = select(access.space == Space.LOCAL, thread.stack_offset, 0)
    return access.offset - select(access.space == Space.SHARED, owner.shared_offset, local_start)


def _plugin() -> Any:
    return instrumentation()[0]


@function
def _close(launch: Launch, request: Request) -> None:
    with when(request.lanes != 0):
        _plugin().on_request(launch, request)


@function
def _close_all(launch: Launch) -> None:
    for space in count(len(SPACES)):
        _close(launch, Requests(_plugin().state_of(launch)).open[space])


@function
def join_request(thread: Thread) -> Request:
    """Enters the launch's access in the request that it belongs to."""
    launch = thread.launch
    access, state = launch.access, Requests(_plugin().state_of(launch))
    request, is_tile, writing = state.open[access.space], access.has(Mode.ASYNC), Mode.WRITES | Mode.ATOMIC
    # Lanes may point to different buffers, whose private copies each start on a page.
    offset = select(access.space == Space.GLOBAL, access.host_address(), offset_in_owner(thread))
    is_same = (request.visit == state.visit) & (request.warp == U64(thread.warp)) & (request.pc == access.pc)
    is_same &= request.mode.has(writing) == access.has(writing)
    with when(is_same & is_tile):
        latest = load(U64, request.offsets.address + U64(request.lanes.population() - 1) * 8)
        with when(latest >> SECTOR_SHIFT == offset >> SECTOR_SHIFT):
            ret(request)
    with when(~is_same | select(is_tile, request.lanes == ALL_LANES, request.lanes.has(thread.bit))):
        _close(launch, request)
        request.pc, request.space, request.storage = access.pc, access.space, access.storage
        request.mode, request.width, request.region_start = access.type.mode, access.type.width, access.region_start
        request.array_offset = offset - (access.address - access.region_start)
        request.warp, request.visit, request.block = thread.warp, state.visit, thread.block.number
        request.lanes, request.continues, request.number = 0, is_same, state.count
        state.count += 1
        memset(request.offsets.address, 0xFF, 8 * WARP_SIZE)
    lane = select(is_tile, request.lanes.population(), thread.lane)
    request.offsets[lane] = offset
    request.lanes |= U32(1) << lane
    return request


class RequestPlugin(Plugin):
    """Watches a launch that prints nothing. It must be the first plugin."""

    exports: Sequence[Function[Any]] = (_close_all,)
    services = (Silence,)
    needs_lockstep = runs_plain_build = True

    def on_request(self, launch: Launch, request: Request) -> None:
        """A native hook: the request is complete."""

    def on_traffic(self, thread: Thread) -> None:
        """A native hook, for an access that moves data."""
        join_request(thread)

    def on_access(self, thread: Thread) -> None:
        access = thread.launch.access
        with when((access.space <= Space.LOCAL) & ~access.has(Mode.ENDS_COPY | Mode.MBARRIER)):
            self.on_traffic(thread)

    def on_group_start(self, warp: Warp, position: U32) -> None:
        Requests(self.state_of(warp.block.launch)).visit += 1

    def finish(self, machine: Machine) -> None:
        machine.call(_close_all)
