"""Takes an address to a place in a storage, and refuses one that has none."""

import ctypes
from collections.abc import Callable

from nbgpu.native import (
    U8,
    U32,
    U64,
    Bool,
    Function,
    Variable,
    function,
    inline,
    load,
    loop,
    otherwise,
    rare,
    ret,
    select,
    store,
    when,
)
from nbgpu.simulator import addresses
from nbgpu.simulator.addresses import EVEN_FIELD, OWN_FIELD, RANK_SHIFT, SHARED_TAGS, WINDOW_BITS
from nbgpu.simulator.state.access import (
    PAGE_SHIFT,
    WIDTHS,
    Access,
    BoundedArray,
    Mode,
    Space,
    Storage,
    TranslationStatus,
)
from nbgpu.simulator.state.instrumentation import instrumentation
from nbgpu.simulator.state.records import HASHED_TLB_ENTRIES, Launch, Thread

PAGER: Function[U32] = Function("pager", [U64], U32)  # Takes an address, and returns a `TranslationStatus`.


class PagerCallback:
    """Lets native code call a Python function as its `PAGER`. An exception cannot pass through, so it is kept."""

    def __init__(self, fill_page: Callable[[int], int]) -> None:
        failures = self.failures = list[BaseException]()

        def call(address: int) -> int:
            try:
                return TranslationStatus.FAULT if failures else fill_page(address)
            except BaseException as error:
                failures.append(error)
                return TranslationStatus.FAULT

        self._function = ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_uint64)(call)
        self.address = ctypes.cast(self._function, ctypes.c_void_p).value

    def raise_failure(self) -> None:
        if self.failures:
            raise self.failures[0]


def tlb_index(address: U64) -> U64:
    return address >> WINDOW_BITS & HASHED_TLB_ENTRIES - 1


def is_outside(offset: U64, width_shift: U64, limit: U64) -> Bool:
    """`limit` counts aligned accesses. A misaligned offset rotates into a huge one, so one comparison finds both."""
    return offset.intrinsic("fshr", offset, width_shift) >= limit


def quiet_place(launch: Launch, address: U64, width: U8) -> U64:
    """Returns the host's address for a read that needs no check beyond its bounds, if the TLB says so; or else null."""
    entry, shift = launch.tlb[tlb_index(address)], U64(width.trailing_zeros())
    offset, is_profiled = address - entry.start, any(plugin.needs_lockstep for plugin in instrumentation())
    return select(is_outside(offset, shift, entry.quiet_limits[shift]) | is_profiled, 0, entry.data + offset)


@inline
def locate(thread: Thread, address: U64, pc: U32, kind: U64) -> U32:
    """Starts the launch's `access`, and returns a `TranslationStatus`. `kind` is an `AccessType`'s word."""
    access = thread.launch.access
    store(access.type, kind)
    access.address, access.pc = address, pc
    with when(~find_region(thread, address)):
        ret(U32(TranslationStatus.FAULT))
    packed = access.type
    is_inside = (address + packed.first >= access.region_start) & (address + packed.stop <= access.region_end)
    is_read_only = access.has(Mode.WRITES) & (access.space >= Space.CONST)
    with when(~is_inside | address.has(packed.width - 1) | is_read_only, unlikely=True):
        ret(U32(TranslationStatus.FAULT))
    pages = access.storage.pages
    with when(pages != 0, unlikely=True), when(load(U8, pages + (access.offset >> PAGE_SHIFT)) == 0):
        with when(thread.launch.pager != 0):
            ret(PAGER.call_at(thread.launch.pager, address))
        ret(U32(TranslationStatus.PAGE_MISSING))
    return U32(TranslationStatus.DONE)


@inline
def find_region(thread: Thread, address: U64) -> Bool:
    """Fills in where the access falls, if there is an array near its address."""
    launch = thread.launch
    access, window = launch.access, address >> WINDOW_BITS
    with when(window == addresses.SHARED):
        ret(_find_shared(thread, address))
    with when(addresses.is_local(address)):
        ret(_find_local(thread, address))
    found = Variable(launch.regions[window & launch.region_mask])
    with when(window < addresses.FIRST_GLOBAL, unlikely=True):
        found.value = _special_region(launch, address)
        with when(found.value == 0):
            ret(Bool(False))
    with otherwise(), when(found.value.start >> WINDOW_BITS != window, unlikely=True):
        ret(Bool(False))
    region = access.region = found.value
    _describe(access, address, region.storage, region.start, region.size_bytes, region.offset)
    with when(launch.tlb[tlb_index(address)].start != region.start, unlikely=True):
        _fill_tlb(launch, tlb_index(address), region)
    return Bool(True)


def _describe(access: Access, address: U64, storage: Storage, start: U64, size_bytes: U64, offset: U64) -> None:
    access.storage, access.space = storage, storage.space
    access.region_start, access.region_end = start, start + size_bytes
    access.offset, access.names_rank = offset + (address - start), 0


@inline
def _find_shared(thread: Thread, address: U64) -> Bool:
    launch, tag = thread.launch, addresses.shared_tag(address)
    region, field = launch.shared_arrays[tag % SHARED_TAGS], tag // SHARED_TAGS
    is_block = (field <= launch.cluster_size) | (field == OWN_FIELD) | (field == EVEN_FIELD)
    with when(~is_block | (region.start == 0), unlikely=True):
        ret(Bool(False))
    owner = Variable(thread.block)
    with when(field != 0):
        owner.value = thread.block.cluster[addresses.rank_named(U32(field) << RANK_SHIFT, thread.block.rank, select)]
    start, offset = region.start + (field << RANK_SHIFT), owner.value.shared_offset + region.offset
    _describe(launch.access, address, launch.shared, start, region.size_bytes, offset)
    launch.access.owner, launch.access.names_rank = owner.value, (field != 0) & (field != OWN_FIELD)
    return Bool(True)


@inline
def _find_local(thread: Thread, address: U64) -> Bool:
    launch = thread.launch
    number, frame, frame_address = addresses.split_local(address)
    with when(number >= launch.local_variable_count, unlikely=True):
        ret(Bool(False))
    variable = launch.local_variables[number]
    start, size_bytes = frame + variable.start, U64(variable.size_bytes)
    offset = thread.stack_offset + start
    _describe(launch.access, address, launch.stacks, frame_address + variable.start, size_bytes, offset)
    return start + size_bytes <= launch.stack_bytes


@function
def _special_region(launch: Launch, address: U64) -> BoundedArray:
    """Returns a kernel's parameter, or the last piece of host memory that starts at or before the address."""
    window = address >> WINDOW_BITS
    with when(window >= addresses.FUNCTIONS):
        index = window - addresses.FIRST_PARAMETER
        ret(select(index < launch.parameter_count, launch.parameters[index], 0))
    low, high = Variable(U64(0)), Variable(launch.host_region_count)
    with loop() as search:
        search.leave_if(low.value == high.value)
        middle = low.value + high.value >> 1
        is_below = launch.host_regions[middle].start <= address
        low.value, high.value = select(is_below, middle + 1, low.value), select(is_below, high.value, middle)
    return select(low.value != 0, launch.host_regions[low.value - 1], 0)


@function
def keep_translation(launch: Launch, index: U64) -> None:
    """Fills an entry of the TLB from the access that has just been made."""
    access = launch.access
    is_in_heap = (access.space != Space.SHARED) & (access.space != Space.LOCAL)
    with when(is_in_heap & (launch.tlb[index].start != access.region_start)):
        _fill_tlb(launch, index, access.region)


@rare
def _fill_tlb(launch: Launch, index: U64, region: BoundedArray) -> None:
    entry, storage = launch.tlb[index], region.storage
    entry.start, entry.data = region.start, storage.data + region.offset
    entry.validity = select(storage.validity != 0, storage.validity + region.offset, 0)
    for place, width in enumerate(WIDTHS):
        is_slow = region.start.has(width - 1) | (storage.pages != 0)
        limit = entry.read_limits[place] = select(is_slow, 0, region.size_bytes // width)
        entry.quiet_limits[place] = select(storage.validity == 0, limit, 0)
        entry.write_limits[place] = select(storage.space == Space.GLOBAL, limit, 0)
    for plugin in instrumentation():
        plugin.on_translation(launch, index, region)
