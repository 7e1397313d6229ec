"""Adding a graph's nodes by hand, and changing them. Each kind of node has one function that makes its step."""

import ctypes
from collections.abc import Callable

from nbgpu.backend import LaunchShape, Step
from nbgpu.programs.api import copies, graphs, launches, pools, streams
from nbgpu.programs.api.graphs import GraphNode
from nbgpu.programs.api.state import Graph, Runtime, in_turn
from nbgpu.programs.api.table import Address, Dim3, Handle, Int, Size, c_types_of, enter, put

MakeStep = Callable[..., Step]


class KernelNode(ctypes.Structure):
    _fields_ = (
        *(("function", ctypes.c_uint64), ("grid", Dim3), ("block", Dim3)),
        *(("shared_bytes", ctypes.c_uint), ("arguments", ctypes.c_uint64)),
    )


class FillNode(ctypes.Structure):
    _fields_ = (
        *(("address", ctypes.c_uint64), ("pitch", ctypes.c_size_t), ("value", ctypes.c_uint)),
        *(("element_bytes", ctypes.c_uint), ("width", ctypes.c_size_t), ("height", ctypes.c_size_t)),
    )


class AllocationNode(ctypes.Structure):
    _fields_ = (("placement", ctypes.c_uint64 * 13), ("size_bytes", ctypes.c_size_t), ("address", ctypes.c_uint64))


def node(adder: str, setter: str = "") -> Callable[[MakeStep], MakeStep]:
    """Enters cudaGraphAdd`adder`, cudaGraph`setter` and cudaGraphExec`setter`. Each ends in the step's parameters."""

    def enter_all(make: MakeStep) -> MakeStep:
        def add(runtime: Runtime, result: int, handle: int, earlier: int, count: int, *given: int) -> None:
            graph, dependencies = runtime.find(handle, Graph), frozenset(graphs.nodes_at(runtime, earlier, count))
            put(result, graphs.node_handle(runtime, graph, graph.add(make(runtime, *given), dependencies)))

        def change(runtime: Runtime, handle: int, *given: int) -> None:
            own = runtime.find(handle, GraphNode)
            own.graph.steps[own.index] = make(runtime, *given)

        def change_in_copy(runtime: Runtime, graph: int, handle: int, *given: int) -> None:
            runtime.find(graph, Graph).steps[runtime.find(handle, GraphNode).index] = make(runtime, *given)

        word, types = ctypes.c_uint64, c_types_of(make)
        enter(f"cudaGraphAdd{adder}", add, [word] * 4 + types)
        if setter:
            enter(f"cudaGraph{setter}", change, [word, *types])
            enter(f"cudaGraphExec{setter}", change_in_copy, [word, word, *types])
        return make

    return enter_all


@node("KernelNode", "KernelNodeSetParams")
def kernel(runtime: Runtime, description: Address) -> Step:
    own = KernelNode.from_address(description)
    shape = LaunchShape(own.grid.sizes, own.block.sizes, own.shared_bytes)
    return launches.find_kernel(runtime, own.function).step(shape, own.arguments)


@node("MemcpyNode", "MemcpyNodeSetParams")
def box_copy(runtime: Runtime, description: Address) -> Step:
    return copies.box_step(runtime, description)


@node("MemcpyNode1D", "MemcpyNodeSetParams1D")
def copy(runtime: Runtime, to: Address, source: Address, size_bytes: Size, direction: Int) -> Step:
    return copies.copy_step(runtime, to, size_bytes, source, size_bytes, size_bytes, 1, direction)


@node("MemcpyNodeToSymbol", "MemcpyNodeSetParamsToSymbol")
def copy_to_symbol(
    runtime: Runtime, symbol: Address, source: Address, size_bytes: Size, offset: Size, way: Int
) -> Step:
    return copy(runtime, copies.find_variable(runtime, symbol).start + offset, source, size_bytes, way)


@node("MemcpyNodeFromSymbol", "MemcpyNodeSetParamsFromSymbol")
def copy_from_symbol(runtime: Runtime, to: Address, symbol: Address, size_bytes: Size, offset: Size, way: Int) -> Step:
    return copy(runtime, to, copies.find_variable(runtime, symbol).start + offset, size_bytes, way)


@node("MemsetNode", "MemsetNodeSetParams")
def fill(runtime: Runtime, description: Address) -> Step:
    own = FillNode.from_address(description)
    element = own.value.to_bytes(4, "little")[: own.element_bytes]
    return copies.fill_step(runtime, own.address, own.pitch, element, own.width * len(element), own.height)


@node("HostNode", "HostNodeSetParams")
def host_call(runtime: Runtime, description: Address) -> Step:
    return streams.host_step(runtime, *(ctypes.c_uint64 * 2).from_address(description))


@node("ChildGraphNode")
def child(runtime: Runtime, graph: Handle) -> Step:
    return graphs.whole_step(runtime, graph)


@node("EmptyNode")
def empty(runtime: Runtime) -> Step:
    return in_turn([])


@node("EventRecordNode", "EventRecordNodeSetEvent")
def record_event(runtime: Runtime, event: Handle) -> Step:
    return runtime.find(event, streams.ProgramEvent).record


@node("EventWaitNode", "EventWaitNodeSetEvent")
def wait_for_event(runtime: Runtime, event: Handle) -> Step:
    return runtime.find(event, streams.ProgramEvent).event.hold_back


@node("MemAllocNode")
def allocate(runtime: Runtime, description: Address) -> Step:
    size_bytes = AllocationNode.from_address(description).size_bytes
    return pools.allocation_step(runtime, description + AllocationNode.address.offset, size_bytes)


@node("MemFreeNode")
def free(runtime: Runtime, address: Address) -> Step:
    return pools.free_step(runtime, address)
