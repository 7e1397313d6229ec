"""The launch, and its resident blocks, warps and threads."""

import enum
from collections.abc import Iterator
from typing import Any

from nbgpu.native import U8, U16, U32, U64, Bool, Embedded, Field, Indirect, Inline, Items, Record, count
from nbgpu.native.containers import Arena, Map, Vector
from nbgpu.ptx.indices import MOST_AXES
from nbgpu.simulator.addresses import SHARED_TAGS
from nbgpu.simulator.state.access import Access, BoundedArray, Storage, TlbEntry
from nbgpu.simulator.state.events import LoggedEvent
from nbgpu.sizes import CACHE_LINE_BYTES, WARP_SIZE

ALL_LANES = 0xFFFFFFFF
BARRIER_COUNT = 16
STEPS_SHIFT = 8
# The TLB's first entries go by the address. Each of the others belongs to the accesses through one pointer.
HASHED_TLB_ENTRIES, TLB_ENTRIES = 32, 56
SIGNAL_TIMES = 256
BACKOFF_COUNT = 48


class State(enum.IntEnum):
    """What a thread is waiting for. A warp has a mask of lanes for each, and those masks are the one wait list."""

    READY = 0
    SPINNING = 1  # At the latch of a loop that may be polling, until all else has had a turn.
    HELPER = 2  # For Python to run its instruction.
    COLLECTIVE = 3  # For the other lanes of its mask.
    WARPGROUP = 4
    BARRIER = 5
    CLUSTER = 6
    PARKED = 7  # Until a helper wakes it.
    ARRIVING = 8  # At a barrier that has not yet counted it.
    ARRIVED = 9  # The same, but it will not wait.
    PREEMPTED = 10  # These two last only until the rest of its group has run.
    EXITED = 11


class SchedulerStatus(enum.IntEnum):
    """Why the scheduler has returned to Python."""

    DONE = 0
    OUT_OF_FUEL = 1
    HELPERS = 2
    STALLED = 3  # No thread is ready.
    RETIRING = 4  # Helpers must forget the finished blocks before their slots are used again.
    PAUSED = 5  # For a plugin to look. The launch then goes on exactly as it would have.


class SlotState(enum.IntEnum):
    """Whether a block's slot is in use."""

    FREE = 0
    RUNNING = 1
    FINISHED = 2


class StackArray(Record):
    """The bounds of an array in a thread's stack."""

    start = Field(U32)  # In its frame.
    size_bytes = Field(U32)


class Backoff(Record):
    """Keeps vector code that often aborts from being tried each time."""

    penalty = Field(U16)
    skips_left = Field(U16)


class Launch(Record):
    """All the native state of one launch. Python reads the same bytes as `Launch.struct`."""

    # Python sets these once for each workspace.
    threads_per_block = Field(U32, is_constant=True)
    warps_per_block = Field(U32, is_constant=True)
    cluster_size = Field(U32, is_constant=True)
    capacity = Field(U32, is_constant=True)  # In blocks.
    resident_limit = Field(U32)  # How many blocks the simulated GPU holds.
    sm_count = Field(U32, is_constant=True)
    warps_per_sm = Field(U32, is_constant=True)
    has_calls = Field(U32)
    has_cluster_barriers = Field(U32)
    is_explicit_cluster = Field(U32, is_constant=True)
    entry_pc = Field(U32)
    block_dim = Inline(U32, 3)
    cluster_dim = Inline(U32, 3)
    dynamic_shared_bytes = Field(U32, is_constant=True)
    shared_start = Field(U32)  # The first byte in use, and the first beyond, of a block's shared memory.
    shared_end = Field(U32)
    shared_stride = Field(U32)
    register_words = Field(U64)  # For each thread: of the kernel's own registers, and of those of its calls.
    call_words = Field(U64)
    stack_bytes = Field(U64)
    blocks = Field(U64)
    warps = Field(U64)
    threads = Field(U64)
    registers = Field(U64)
    call_registers = Field(U64)
    undo_log = Field(U64, is_constant=True)
    queue = Indirect(U32)  # A ring of the slots that have ready threads.
    finish_times = Indirect(U64)  # For each block that the GPU holds at once: the clock when its last one ended.
    code = Indirect(U64)  # Of each routine.
    fast_paths = Indirect(U64)  # For each pc: a plan that starts with its function, or null.
    symbols = Indirect(U64)  # The address of each module variable.
    local_variables = Indirect(StackArray)
    local_variable_count = Field(U32)
    parameter_count = Field(U32)
    parameters = Indirect(BoundedArray)
    arguments = Embedded(Storage)
    shared = Embedded(Storage)
    stacks = Embedded(Storage)
    shared_arrays = Inline(BoundedArray, SHARED_TAGS)
    prepared_slots = Field(U32)  # How many have had their constant fields set.

    # Python sets these for each launch.
    grid_dim = Inline(U32, 3)
    cluster_counts = Inline(U32, 3)  # The same, in clusters.
    block_count = Field(U64)
    chosen_clusters = Indirect(U64)  # Null if all run.
    grid_workspace = Field(U64)
    stack_limit = Field(U64)
    waived_loads = Indirect(U8)  # For each pc: whether it may read outside its array. Null if none may.
    wave_limit = Field(U32)  # How many blocks may be resident now.
    regions = Indirect(BoundedArray)  # The heap's, by window modulo their number.
    region_mask = Field(U64)
    host_regions = Indirect(BoundedArray)  # In order of address.
    host_region_count = Field(U64)

    # The rest start each launch as zero.
    fuel = Field(U64)  # Thread instructions until the scheduler returns. It is signed.
    loop_budget = Field(U32, is_constant=True)  # How long one thread may run before a latch preempts it.
    detects_livelock = Field(U32, is_constant=True)  # Then each pass through a loop yields.
    preempted_steps = Field(U32)  # The longest turn so far of a warp of which several lanes were preempted.
    has_helper_state = Field(U32)  # Then Python wakes spinning threads, and retires finished blocks.
    is_filling = Field(U32)  # A wave of blocks is being started.
    resident = Field(U32)  # How many blocks are running.
    finished = Field(U32)  # How many have ended, but still hold their slots.
    used_slots = Field(U32)
    lowest_free_slot = Field(U32)  # None below it is free.
    queue_head = Field(U32)
    queue_length = Field(U32)
    stuck_slot = Field(U32)  # One more than that of a block whose threads all wait for each other.
    has_used_poison = Field(U32)
    is_paused = Field(U32)
    quiet_rounds = Field(U32)  # For how many rounds the running block has polled while `changes` was `changes_seen`.
    changes_seen = Field(U64)
    next_block = Field(U64)
    blocks_done = Field(U64)
    helper_count = Field(U64)  # How many threads wait for a helper.
    # Counts progress: a thread ends, or a strong write changes memory. With `detects_livelock`, any write counts.
    changes = Field(U64)
    warp_steps = Field(U64)
    current_block = Field(U64)
    pager = Field(U64)  # Null, or a `PAGER` that fills a missing page while the thread waits.
    copy_queues = Field(U64)  # A `CopyQueue` for each thread, once some thread has started a `cp.async`.
    fault_count = Field(U64)
    fault = Embedded(LoggedEvent)  # The lowest thread's.
    fault_details = Inline(U64, 2 * MOST_AXES)
    events = Embedded(Vector)
    origins = Embedded(Vector)
    origin_numbers = Embedded(Map)
    poisoned_storages = Embedded(Vector)
    arena = Embedded(Arena)
    access = Embedded(Access)
    tlb = Inline(TlbEntry, TLB_ENTRIES)
    signal_times = Inline(U64, SIGNAL_TIMES)  # When the latest strong write was, by a hash of its address.

    def block(self, slot: Any) -> "Block":
        return Block(self.blocks).after(slot)

    def thread(self, number: Any) -> "Thread":
        return Thread(self.threads).after(number)


class Block(Record):
    """A slot for one resident block, and the state of the block that is in it."""

    launch = Field(Launch, is_constant=True)
    first_warp = Field(U64)
    first_thread = Field(U64)
    shared_offset = Field(U64)
    shared_data = Field(U64, is_constant=True)
    shared_validity = Field(U64, is_constant=True)
    slot = Field(U32)
    rank = Field(U32)

    number = Field(U64)  # Blocks start in order of cluster, and then of rank.
    index = Inline(U32, 3)
    finish_index = Field(U32)  # Into the launch's `finish_times`.
    phase = Field(U32)
    is_queued = Field(U32)
    live_warps = Field(U32)
    has_lost_threads = Field(U32)
    has_mismatched_barriers = Field(U32)  # Its warps once met at different `__syncthreads()`.
    spin_limit = Field(U32)  # How many rounds its spinning threads get before other blocks have a turn.
    rounds = Field(U32)
    pending_barriers = Field(U32)
    passed_key = Field(U32)  # Zero, unless all threads met at one plain `__syncthreads()` when a barrier last opened.
    expected = Inline(U32, BARRIER_COUNT)  # The threads that each barrier counts. Zero for all.

    @property
    def warps(self) -> "Items[Warp]":
        return Items(Warp, self.first_warp)

    def each_warp(self) -> "Iterator[Warp]":
        """A native loop."""
        warps = self.warps
        return (warps[index] for index in count(self.launch.warps_per_block))

    @property
    def threads(self) -> "Items[Thread]":
        return Items(Thread, self.first_thread)

    @property
    def cluster(self) -> "Items[Block]":
        return Items(Block, U64(self) - U64(self.rank) * Block.stride)


class Warp(Record):
    """A resident warp. A `U32` of lanes has a bit for each, and `lanes` has such a mask for each `State`."""

    alignment = CACHE_LINE_BYTES  # So that no vector of a row straddles two lines.

    # For each lane. A position is twice the pc, plus one once the instruction there has begun.
    x = Inline(U32, WARP_SIZE)  # Its `threadIdx`.
    y = Inline(U32, WARP_SIZE)
    z = Inline(U32, WARP_SIZE)
    outcomes = Inline(U32, WARP_SIZE)  # Of its last turn: `steps << STEPS_SHIFT | State`.
    positions = Inline(U32, WARP_SIZE)
    resume_points = Inline(U32, WARP_SIZE)
    cluster_arrivals = Inline(U32, WARP_SIZE)
    # Each lane's operands at a barrier or a collective. Lanes complete one together if their masks and keys are equal.
    masks = Inline(U32, WARP_SIZE)
    keys = Inline(U32, WARP_SIZE)
    source_lanes = Inline(U32, WARP_SIZE)
    values = Inline(U64, WARP_SIZE)
    poisons = Inline(U64, WARP_SIZE)
    results = Inline(U64, WARP_SIZE)
    result_poisons = Inline(U64, WARP_SIZE)
    resolvers = Inline(U64, WARP_SIZE)  # A function that fills the results; or else the `State` that comes next.

    block = Field(Block, is_constant=True)
    first_thread = Field(U64, is_constant=True)
    registers = Field(U64, is_constant=True)  # The kernel's own.
    number = Field(U32)  # Among all that are resident.
    present = Field(U32)  # A block's last warp may be short.

    alive = Field(U32)
    active = Field(U32)  # The active mask: the lanes that are running together.
    participants = Field(U32)  # The lanes of a barrier or a collective that is being released.
    waiting = Field(U32)  # Those of them that waited for it.
    clock = Field(U64)  # Simulated time, counted in instructions.
    idle_passes = Field(U64)
    lanes = Inline(U32, len(State))
    arrived = Inline(U32, BARRIER_COUNT)
    blocked = Inline(U32, BARRIER_COUNT)
    backoffs = Inline(Backoff, BACKOFF_COUNT)  # By resume point and half warp, modulo their number.

    @property
    def threads(self) -> "Items[Thread]":
        return Items(Thread, self.first_thread)


class Thread(Record):
    """A resident thread: its indices, and its current call frame."""

    launch = Field(Launch, is_constant=True)
    block = Field(Block, is_constant=True)
    warp = Field(Warp, is_constant=True)
    stack_offset = Field(U64, is_constant=True)
    number = Field(U32, is_constant=True)
    index = Field(U32, is_constant=True)

    # Of the call that it is in.
    routine = Field(U32)
    registers = Field(U64)
    base = Field(U32)  # The routine's first pc.
    frame = Field(U32)  # In its stack.
    depth = Field(U32)
    recursion_bytes = Field(U32)  # The least that its recursive calls would take of a GPU's stack.

    @property
    def lane(self) -> U32:
        return self.known["lane"] if self.known else self.index & WARP_SIZE - 1

    @property
    def bit(self) -> U32:
        return U32(1) << self.lane

    @property
    def is_leader(self) -> Bool:
        """Whether it is the lowest lane of the running group."""
        return self.warp.active.trailing_zeros() == self.lane
