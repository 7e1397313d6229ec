"""The native side of the `Tracer`: the log of what the traced warps do."""

from nbgpu.measure.profiling.counter import Counter, CounterState
from nbgpu.measure.profiling.loop_sampling import warp_loops
from nbgpu.measure.profiling.requests import Request, offset_in_owner
from nbgpu.measure.profiling.rounds import BlockRound, Rounds
from nbgpu.native import (
    U32,
    U64,
    Bool,
    Embedded,
    Field,
    Indirect,
    Inline,
    Items,
    Record,
    Variable,
    count,
    function,
    loop,
    maximum,
    minimum,
    otherwise,
    ret,
    select,
    set_bits,
    when,
)
from nbgpu.native.containers import Map, Vector, entry_for, push
from nbgpu.simulator.state.access import Mode, Space, Storage
from nbgpu.simulator.state.records import Launch, Thread, Warp
from nbgpu.sizes import LINE_SHIFT, SECTOR_BYTES, SECTOR_SHIFT, WARP_SIZE, WORD_SHIFT

LOCAL_LINES = 1 << 56  # Beyond those of any buffer.
LARGE_BYTES = 4 << 20  # Passes over a smaller array may go back to the same lines, and then evict none.
SEARCHED_TOUCHES = 32  # A request's latest, for a line that it touches again.
ENTRY_TOUCHES = 4  # A visit or a request takes as much of a warp's room as so many touches.


class Visit(Record):
    """A warp starts a basic block."""

    warp = Field(U32)
    pc = Field(U32)
    time = Field(U64)  # The launch's requests so far.
    lanes = Field(U32)


class LoggedRequest(Record):
    warp = Field(U32)
    pc = Field(U32)
    time = Field(U64)
    storage = Field(U64)  # Null for local memory.
    first = Field(U64)  # Its touches.
    count = Field(U32)
    mode = Field(U32)
    lanes = Field(U32)
    addresses = Field(U32)  # These two are counted only for an atomic.
    crowd = Field(U32)  # The most lanes at one address.
    width = Field(U32)
    gap = Field(U64)  # Its warp's `gap`.


class Touch(Record):
    line = Field(U64)  # Above a bit for each sector.


class Signal(Record):
    """A thread uses an mbarrier."""

    warp = Field(U32)
    pc = Field(U32)
    visits = Field(U64)  # The log's, so far.
    mode = Field(U32)
    address = Field(U32)


class TracedWarp(Record):
    rounds = Embedded(Rounds)  # They are spent in touches.
    gap = Field(U64)  # The requests to large arrays that skipped passes would have made, since the last logged one.


class Spread(Record):
    """Of one pc: how much its lanes differ in their addresses of constant memory, or in what they `match`."""

    requests = Field(U64)
    values = Field(U64)  # The distinct ones of each request.
    lowest = Field(U64)  # These two are addresses. Zero until there is one.
    highest = Field(U64)


class Log(Record):
    counts = Embedded(CounterState)
    traced = Indirect(U32)  # For each block that runs: one more than its place among the traced, or zero.
    warps = Indirect(TracedWarp)
    blocks = Indirect(BlockRound)  # For each of those warps.
    block_count = Field(U32)
    room = Field(U64)  # For a warp's first round. Later ones have less.
    visits = Embedded(Vector)
    requests = Embedded(Vector)
    touches = Embedded(Vector)
    signals = Embedded(Vector)
    spreads = Indirect(Spread)
    ends = Embedded(Map)  # Of each array's reads and writes: the highest address, and the complement of the lowest.
    constant_key = Field(U64)  # These three are of the latest read of constant memory.
    constant_count = Field(U32)
    constant_addresses = Inline(U64, WARP_SIZE)


def _log_of(launch: Launch) -> Log:
    return Log(Counter.state_of(launch))


def _traced_warp(launch: Launch, block_number: U64, warp: Warp) -> U32:
    """Returns the warp's number among the traced. If it is not among them, the native function returns."""
    log = _log_of(launch)
    traced = log.traced[block_number]
    with when((traced == 0) | (launch.arena.is_exhausted != 0)):
        ret()
    return (traced - 1) * launch.warps_per_block + warp.threads[0].index // WARP_SIZE


@function
def log_visit(warp: Warp, pc: U32, basic_block: U32, fewest_visits: U32) -> None:
    """The trace has only a loop's first passes, which follow each other."""
    launch, loops = warp.block.launch, warp_loops(warp.threads[0])
    log, number = _log_of(launch), _traced_warp(launch, warp.block.number, warp)
    rounds, block = log.warps[number].rounds, log.blocks[number * log.block_count + basic_block]
    loops.is_traced = 0
    with when((loops.skipped != 0) | (loops.spins_again != 0)):
        ret()
    with when(rounds.is_open(block)):
        loops.is_traced = U32(rounds.admit(block, fewest_visits, log.room >> U64(minimum(rounds.current, U32(3)))))
    with when(loops.is_traced == 0):
        rounds.has_gap = 1
        ret()
    rounds.spent += ENTRY_TOUCHES
    visit = Visit(push(launch.arena, log.visits, Visit.stride))
    visit.warp, visit.pc, visit.time, visit.lanes = number, pc, log.counts.requests.count, warp.active


@function
def _touch(launch: Launch, request: LoggedRequest, line: U64, sector: U64) -> None:
    """The request's touches are the log's last."""
    touches = _log_of(launch).touches
    items, index = Items(Touch, touches.data), Variable(touches.length)
    oldest = maximum(request.first + SEARCHED_TOUCHES, index.value) - SEARCHED_TOUCHES
    with loop() as search:
        search.leave_if(index.value == oldest)
        index.value -= 1
        with when(items[index.value].line >> 4 == line):
            items[index.value].line |= U64(1) << sector
            ret()
    Touch(push(launch.arena, touches, Touch.stride)).line = line << 4 | U64(1) << sector
    request.count += 1


@function
def log_request(launch: Launch, request: Request) -> None:
    """A tile's requests are joined into one."""
    log, warp = _log_of(launch), _traced_warp(launch, request.block, Warp(request.warp))
    with when(request.is_traced == 0):
        is_large = (request.space == Space.GLOBAL) & (Storage(request.storage).size_bytes > LARGE_BYTES)
        log.warps[warp].gap += select(is_large, request.skipped, U64(0))
        ret()
    latest, continues = Variable(LoggedRequest(log.requests.data).after(log.requests.length - 1)), Variable(Bool(False))
    with when((request.continues != 0) & (log.requests.length != 0)):
        continues.value = (latest.value.warp == warp) & (latest.value.pc == request.pc)
    with when(~continues.value):
        latest.value = new = LoggedRequest(push(launch.arena, log.requests, LoggedRequest.stride))
        new.warp, new.pc, new.time, new.mode = warp, request.pc, request.number, request.mode
        new.storage, new.first = select(request.space == Space.LOCAL, U64(0), request.storage), log.touches.length
        # A tile's lanes are sectors.
        new.width = select(request.mode.has(Mode.ASYNC), U32(SECTOR_BYTES), request.width)
        new.gap, log.warps[warp].gap = log.warps[warp].gap, 0
        new.lanes = new.addresses = new.crowd = new.count = 0
    logged = latest.value
    logged.lanes += request.lanes.population()
    for lane in set_bits(request.lanes):
        offset = U64(request.offsets[lane])
        with when(request.space == Space.GLOBAL):
            _touch(launch, logged, offset >> LINE_SHIFT, offset >> SECTOR_SHIFT & 3)
        with otherwise():  # Word n of all the lanes' stacks is one line.
            for word in count(maximum(request.width >> WORD_SHIFT, U32(1))):
                line = (U64(warp) << 24 | LOCAL_LINES) + (offset >> WORD_SHIFT) + word
                _touch(launch, logged, line, U64(lane >> 3))
        with when(request.mode.has(Mode.ATOMIC)):
            crowd = Variable(U32(1))
            for lower in count(lane):
                crowd.value += U32(U64(request.offsets[lower]) == offset)
            logged.addresses += U32(crowd.value == 1)
            logged.crowd = maximum(logged.crowd, crowd.value)
    with when(~continues.value):  # One warp may move the tiles of a whole block, and must not run out of room first.
        log.warps[warp].rounds.spent += ENTRY_TOUCHES + logged.count


@function
def log_ends(launch: Launch, request: Request) -> None:
    """Takes any request to global memory, traced or not."""
    address, is_write = U64(request.offsets[request.lanes.trailing_zeros()]), U64(request.mode.has(Mode.WRITES))
    for end, value in enumerate((~address, address)):
        entry = entry_for(launch.arena, _log_of(launch).ends, request.storage, 2 * is_write + end)
        entry.value = maximum(entry.value, value)


@function
def log_signal(thread: Thread) -> None:
    with when(warp_loops(thread).is_traced == 0):
        ret()
    launch, log = thread.launch, _log_of(thread.launch)
    warp = _traced_warp(launch, thread.block.number, thread.warp)
    signal = Signal(push(launch.arena, log.signals, Signal.stride))
    signal.warp, signal.pc, signal.visits = warp, launch.access.pc, log.visits.length
    signal.mode, signal.address = launch.access.type.mode, offset_in_owner(thread)


@function
def log_constant_read(launch: Launch) -> None:
    """Constant memory serves one address at a time, so it counts how many each warp's lanes ask for."""
    log, access = _log_of(launch), launch.access
    reads, key = log.spreads[access.pc], log.counts.requests.visit << 24 ^ U64(access.pc)
    reads.lowest = select(reads.lowest == 0, access.address, minimum(reads.lowest, access.address))
    reads.highest = maximum(reads.highest, access.address)
    with when((log.constant_key != key) | (log.constant_count == WARP_SIZE)):
        log.constant_key, log.constant_count, reads.requests = key, 0, reads.requests + 1
    for index in count(log.constant_count):
        with when(log.constant_addresses[index] == access.address):
            ret()
    log.constant_addresses[log.constant_count] = access.address
    log.constant_count, reads.values = log.constant_count + 1, reads.values + 1


@function
def log_exchange(warp: Warp) -> None:
    """After a `match.any`, each value has one lane that is the lowest in its own result. Other counts are not read."""
    spread = _log_of(warp.block.launch).spreads[warp.positions[warp.participants.trailing_zeros()] >> 1]
    spread.requests += 1
    for lane in set_bits(warp.participants):
        spread.values += U64(U32(warp.results[lane]).trailing_zeros() == lane)
