"""Graphs: capturing, copying and launching. A launch runs the nodes one by one, each with its checks."""

import ctypes
import functools
import graphlib
import itertools
from dataclasses import dataclass
from typing import ClassVar

from nbgpu.backend import Backend, Event, Queue, Step, Stream
from nbgpu.programs.api.state import Graph, ProgramStream, Runtime, in_turn
from nbgpu.programs.api.table import Address, CallFailed, Handle, Size, Status, api, put


@dataclass
class GraphNode:
    """A place among a graph's steps, which is the same in its copies."""

    noun: ClassVar[str] = "a graph's node"
    graph: Graph
    index: int


@api("cudaStreamBeginCapture")
def begin_capture(runtime: Runtime, stream: Handle) -> None:
    if runtime.stream(stream).capture:
        raise CallFailed(Status.IllegalState, "is given a stream that is already being captured")
    runtime.stream(stream).capture = Graph(is_open=True)
    runtime.loader.forget_repeats()


@api("cudaStreamEndCapture")
def end_capture(runtime: Runtime, stream: Handle, result: Address) -> None:
    if not (graph := runtime.stream(stream).capture):
        raise CallFailed(Status.IllegalState, "is given a stream that is not being captured")
    graph.is_open = False
    for item in (runtime.default_stream, *runtime.handles.values()):
        if isinstance(item, ProgramStream) and item.capture is graph:
            item.capture, item.captured = None, frozenset()
    put(result, runtime.new_handle(graph))


@api("cudaStreamIsCapturing")
def is_capturing(runtime: Runtime, stream: Handle, result: Address) -> None:
    put(result, runtime.stream(stream).capture is not None, ctypes.c_int)


@api("cudaGraphCreate")
def create(runtime: Runtime, result: Address) -> None:
    put(result, runtime.new_handle(Graph()))


@api("cudaGraphInstantiate", "cudaGraphInstantiateWithFlags")
def instantiate(runtime: Runtime, result: Address, graph: Handle) -> None:
    _in_order(runtime.find(graph, Graph))
    clone(runtime, result, graph)


@api("cudaGraphClone")
def clone(runtime: Runtime, result: Address, graph: Handle) -> None:
    put(result, runtime.new_handle(runtime.find(graph, Graph).copy()))


@api("cudaGraphExecUpdate")
def update(runtime: Runtime, executable: Handle, graph: Handle, result: Address) -> None:
    updated, new = runtime.find(executable, Graph), runtime.find(graph, Graph).copy()
    updated.steps, updated.dependencies = new.steps, new.dependencies
    put(result, 0, ctypes.c_int)


@api("cudaGraphDestroy", "cudaGraphExecDestroy")
def destroy(runtime: Runtime, graph: Handle) -> None:
    runtime.destroy(graph, Graph)


@api("cudaGraphLaunch")
def launch(runtime: Runtime, graph: Handle, stream: Handle) -> None:
    """As in CUDA, a graph never overlaps itself."""
    found = runtime.find(graph, Graph)
    last = found.last_launch = found.last_launch or runtime.backend.create_event()
    runtime.stream(stream).submit(in_turn([last.hold_back, whole_step(runtime, graph), last.record]))


@api("cudaGraphGetNodes")
def get_nodes(runtime: Runtime, handle: Handle, results: Address, count: Address) -> None:
    graph = runtime.find(handle, Graph)
    found = min(len(graph.steps), ctypes.c_size_t.from_address(count).value) if results else len(graph.steps)
    for index in range(found if results else 0):
        put(results + 8 * index, node_handle(runtime, graph, index))
    put(count, found)


@api("cudaGraphAddDependencies")
def add_dependencies(
    runtime: Runtime, handle: Handle, earlier: Address, later: Address, _: Address, count: Size
) -> None:
    graph = runtime.find(handle, Graph)
    for first, second in zip(nodes_at(runtime, earlier, count), nodes_at(runtime, later, count)):
        graph.dependencies[second] |= {first}


def node_handle(runtime: Runtime, graph: Graph, index: int) -> int:
    if index not in graph.handles:
        graph.handles[index] = runtime.new_handle(GraphNode(graph, index))
    return graph.handles[index]


def nodes_at(runtime: Runtime, handles: int, count: int) -> list[int]:
    """Reads an array of nodes."""
    return (
        [runtime.find(item, GraphNode).index for item in (ctypes.c_uint64 * count).from_address(handles)]
        if handles
        else []
    )


def whole_step(runtime: Runtime, handle: int) -> Step:
    """Branches get streams of their own only on a device that can find races between them."""
    graph = runtime.find(handle, Graph).copy()
    order = _in_order(graph)
    is_chain = all(first in graph.dependencies[second] for first, second in itertools.pairwise(order))
    if is_chain or not runtime.backend.host_races:
        return in_turn([graph.steps[index] for index in order])
    return functools.partial(_run_branches, runtime.backend, graph, order)


def _in_order(graph: Graph) -> list[int]:
    """Returns the nodes in the order of adding, unless their dependencies need another."""
    if all(first < second for second, earlier in enumerate(graph.dependencies) for first in earlier):
        return list(range(len(graph.steps)))
    try:
        return list(graphlib.TopologicalSorter(dict(enumerate(graph.dependencies))).static_order())
    except graphlib.CycleError:
        raise CallFailed(Status.InvalidValue, "is given a graph whose dependencies form a cycle") from None


def _run_branches(backend: Backend, graph: Graph, order: list[int], stream: Stream) -> None:
    branches: dict[int, Queue] = {}  # By the last node on each.
    ends: dict[int, Event] = {}
    for index in order:
        if continued := graph.dependencies[index] & branches.keys():
            branch = branches.pop(max(continued))
        else:
            backend.order((branch := backend.create_stream(0)).handle, stream)
        for other in graph.dependencies[index]:
            ends[other].hold_back(branch.handle)
        graph.steps[index](branch.handle)
        ends[index] = backend.create_event()
        ends[index].record(branch.handle)
        branches[index] = branch
    for index in branches:
        ends[index].hold_back(stream)
