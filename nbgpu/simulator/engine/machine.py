"""Python's handle on a running launch."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.faults import Dim, Extent, Fault, Names, Place, Site, Thread, unflatten
from nbgpu.native import Function, Record
from nbgpu.native.jit import LoadedCode
from nbgpu.ptx.program import argument_offsets
from nbgpu.ptx.syntax import Address, Immediate, Instruction
from nbgpu.simulator import addresses
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.engine import scheduler
from nbgpu.simulator.engine.workspace import Workspace
from nbgpu.simulator.memory.heap import Heap, bytes_at
from nbgpu.simulator.settings import SETTINGS
from nbgpu.simulator.state.instrumentation import Instrumentation
from nbgpu.simulator.state.records import State
from nbgpu.sizes import WARP_SIZE

Kind = TypeVar("Kind")


class AddressOperand(NamedTuple):
    """What a report needs to know of the address that an instruction uses."""

    address: Address | None
    width: int
    element_bytes: int

    @staticmethod
    def of(instruction: Instruction, verb: str) -> "AddressOperand":
        """For an instruction that native code runs."""
        match (opcode := instruction.decoded).name, instruction.operands[:3]:
            case "cp.async", (Address() as destination, Address() as source, Immediate(size)):
                return AddressOperand(source if verb == "reads" else destination, int(size), 4)
        return AddressOperand(instruction.address, opcode.width or 1, opcode.element_bytes or 1)


class PoisonUse(NamedTuple):
    """A use of an uninitialized value. `use` completes the words "the value ..."."""

    poison: int
    pc: int
    use: str
    thread: Thread


def items_of(vector: Any, kind: type[Record]) -> Array:
    """Returns the items of a native `Vector`, in place."""
    if not vector.length:
        return np.zeros(0, kind.dtype)
    return bytes_at(vector.data, vector.length * kind.stride).view(kind.dtype)


class Machine:
    """Owns what one launch has beyond its workspace: its arguments, its plugins and the state of its helpers."""

    def __init__(
        self,
        kernel: LinkedKernel,
        library: LoadedCode,
        workspace: Workspace,
        heap: Heap,
        plugins: Sequence[Instrumentation],
        arguments: bytes,
        names: Callable[[], Names],
    ) -> None:
        self.kernel, self.library, self.workspace, self.heap = kernel, library, workspace, heap
        self.plugins, self.arguments, self._names = plugins, arguments, names
        self.launch, self.address = workspace.launch, workspace.address
        self.services: dict[type, Any] = {}
        self.operands: dict[tuple[int, str], AddressOperand] = {}  # Of helpers, by pc and verb.
        self.helper_calls = 0
        self.poison_uses: list[PoisonUse] = []  # That helpers have found.
        self.tolerated_sites: set[Site] = set()  # Of races that a comment has waived.
        self.held_fault: Fault | None = None  # Deferred for a while, in case a fault that explains it turns up.

    @property
    def names(self) -> Names:
        return self._names()

    def call(self, function: Function[Any], *arguments: Any) -> Any:
        """Calls a function of the runtime library, whose first parameter is the launch. Arrays go by their address."""
        numbers = [item.ctypes.data if isinstance(item, np.ndarray) else item for item in arguments]
        return self.library[function](self.address, *numbers)

    def state_of(self, plugin: Instrumentation) -> int:
        return self.address + plugin.state_offset(self.plugins)

    def service(self, kind: type[Kind]) -> Kind:
        """Returns the launch's one `Service` of a kind, or a plugin's own subclass of that kind."""
        if kind not in self.services:
            offered = (item for plugin in self.plugins for item in plugin.services if issubclass(item, kind))
            chosen: Any = next(offered, kind)
            self.services[kind] = self.services[chosen] = self.services.get(chosen) or chosen(self)
            self.launch.has_helper_state |= chosen.remembers_blocks
        return self.services[kind]

    @property
    def running_services(self) -> list[Any]:
        """Each once: a plugin's subclass is also listed under the kind that it stands for."""
        return list(dict.fromkeys(self.services.values()))

    def point_at_heap(self) -> None:
        """Must follow any change to the heap's tables."""
        launch, heap = self.launch, self.heap
        launch.regions, launch.region_mask, launch.host_regions, launch.host_region_count = heap.tables
        ctypes.memset(launch.tlb, 0, ctypes.sizeof(launch.tlb))

    def variable_address(self, name: str) -> int:
        return int(self.workspace.symbols[list(self.kernel.variables).index(name)])

    @property
    def heeds_comments(self) -> bool:
        return SETTINGS.get().waivers and not any(plugin.is_strict for plugin in self.plugins)

    def is_waived(self, site: Site) -> bool:
        return self.heeds_comments and self.names.waives(site, "race")

    def threads_in(self, state: State) -> Array:
        """Returns their numbers, in order."""
        warps, threads = self.launch.warps_per_block, self.launch.threads_per_block
        masks = np.ascontiguousarray(self.workspace.warps["lanes"][: self.launch.used_slots * warps, state])
        places = np.flatnonzero(np.unpackbits(masks.view(np.uint8), bitorder="little"))
        return places - places // (warps * WARP_SIZE) * (warps * WARP_SIZE - threads)

    def threads_of(self, slots: Array) -> Array:
        size = self.launch.threads_per_block
        return (slots[:, None] * size + np.arange(size)).reshape(-1)

    def lane_values(self, field: str, threads: Array) -> Array:
        """Returns what one of the warps' arrays holds for each of some threads."""
        return self.workspace.warps[field][self.warps_and_lanes(threads)]

    def warps_and_lanes(self, threads: Array) -> tuple[Array, Array]:
        slots, indices = np.divmod(threads, self.launch.threads_per_block)
        return slots * self.launch.warps_per_block + indices // WARP_SIZE, indices % WARP_SIZE

    def move(self, threads: Array, source: State, destination: State) -> None:
        self.call(scheduler.move_threads, np.ascontiguousarray(threads, np.int64), len(threads), source, destination)

    def block_number(self, slot: int) -> int:
        return int(self.workspace.blocks["number"][slot])

    def block_index(self, number: int) -> Dim:
        launch = self.launch
        cluster, rank = divmod(number, launch.cluster_size)
        if launch.chosen_clusters:
            cluster = ctypes.c_uint64.from_address(launch.chosen_clusters + 8 * cluster).value
        sizes: Any = tuple(launch.cluster_dim)
        corner = unflatten(cluster, tuple(launch.cluster_counts))
        x, y, z = (at * size + within for at, size, within in zip(corner, sizes, unflatten(rank, sizes)))
        return x, y, z

    def thread_name(self, block_number: int, index: int) -> Thread:
        return Thread(self.block_index(block_number), unflatten(index, tuple(self.launch.block_dim)))

    def rank_of(self, thread: int) -> tuple[int, int]:
        """Returns a resident thread's block number and index, which order it among all the launch's threads."""
        slot, index = divmod(int(thread), self.launch.threads_per_block)
        return self.block_number(slot), index

    def name_of(self, thread: int) -> Thread:
        return self.thread_name(*self.rank_of(thread))

    def place(self, pc: int, verb: str, address: int) -> Place:
        """Describes the bytes that an instruction touched. `verb` tells a copy's source from its destination."""
        routine, _, instruction, _ = self.kernel.locate(pc)
        address = (address + (1 << 63)) % (1 << 64) - (1 << 63)  # As a signed number.
        operand, width, element_bytes = self.operands.get((pc, verb)) or AddressOperand.of(instruction, verb)
        roots = routine.provenance.of(operand)
        extent = self._shared_extent(address, {root.symbol for root in roots}) or self._extent(address)
        offsets = argument_offsets(self.kernel.function, roots)
        return Place(extent, address - extent.start, width, element_bytes, offsets)

    def _shared_extent(self, address: int, symbols: set[str]) -> Extent | None:
        if not addresses.is_shared(address):
            return None
        field, tag = divmod(addresses.shared_tag(address), addresses.SHARED_TAGS)
        arrays = self.workspace.shared_arrays
        is_block = 0 <= field <= self.launch.cluster_size or field in (addresses.EVEN_FIELD, addresses.OWN_FIELD)
        # A far overrun leaves its tag, but the code tells which array was meant.
        meant = [own for own, array in arrays.items() if array.symbol and array.symbol in symbols]
        if len(meant) == 1 and not (is_block and tag in arrays and field not in (0, addresses.OWN_FIELD)):
            tag, field = meant[0], field * is_block
        elif not is_block or tag not in arrays:
            return None
        symbol, offset, size_bytes = arrays[tag]
        start = addresses.SHARED_BASE + (field << addresses.RANK_SHIFT) + (tag << addresses.SHARED_TAG_SHIFT) + offset
        return Extent("shared", start, size_bytes, symbol)

    def _extent(self, address: int) -> Extent:
        function, index = self.kernel.function, (address >> addresses.WINDOW_BITS) - addresses.FIRST_PARAMETER
        if addresses.is_local(address):
            number, _, frame = addresses.split_local(address)
            for routine, name in list(self.kernel.local_numbers)[number : number + 1]:
                if routine is self.kernel.entry:  # Its frame is the first, whatever a far overrun's address says.
                    frame = addresses.local_address(number, 0, 0)
                return Extent("local", frame + routine.spans[name].start, len(routine.spans[name]))
        elif 0 <= index < len(function.parameters):
            start = addresses.middle_of(addresses.FIRST_PARAMETER + index) + function.parameter_offsets[index]
            return Extent("param", start, function.parameters[index].size_bytes, function.parameters[index].name)
        elif allocation := self.heap.find(address):
            return allocation.extent
        if abs(address - addresses.SHARED_BASE - addresses.NOT_SHARED) < 1 << addresses.RANK_SHIFT:
            return Extent("not shared")
        return Extent("null" if abs(address) < addresses.MIDDLE else "nowhere")
