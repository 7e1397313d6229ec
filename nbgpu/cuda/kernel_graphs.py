"""Repeats a launch as a graph of one node, which takes the driver little more than half as long as a plain launch.

New arguments for the node cost most of that gain, and a new grid costs more than all of it. So each graph keeps one
shape. It keeps one stream too, because the launches of a graph never overlap.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable

from cuda.bindings import driver as api

from nbgpu.backend import DEFAULT_STREAM, SHAPE_BYTES, Plan, Stream
from nbgpu.cuda.driver import bound, find_driver
from nbgpu.cuda.gpu import Gpu, Word
from nbgpu.errors import DeviceError

PLAIN_LAUNCHES = 128  # Before a graph is made, since fewer would not repay its cost.
# A graph takes the GPU up to half a microsecond longer. Past so many waves of threads, the GPU sets the pace anyway.
MOST_WAVES = 3
GRAPH_WEIGHT_BYTES = 64 << 10
OLDEST_DRIVER = (13, 0)  # The gain has not been measured with earlier ones.
# NVIDIA's profilers set these. Nsight Systems would show nameless graphs in place of kernels.
PROFILER_VARIABLES = ("CUDA_INJECTION64_PATH", "NV_NSIGHT_INJECTION_PORT_BASE")


class Node(ctypes.Structure):
    """The driver's `CUDA_KERNEL_NODE_PARAMS`. Its shape lies as in a plan's record."""

    _fields_ = (
        ("function", ctypes.c_void_p),
        ("shape", ctypes.c_ubyte * SHAPE_BYTES),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
        ("unused", ctypes.c_void_p * 3),
    )


@functools.cache
def are_used() -> bool:
    return (find_driver().version or ()) >= OLDEST_DRIVER and not any(map(os.environ.get, PROFILER_VARIABLES))


class KernelGraph:
    """Owns a graph of one kernel, and the driver's calls that update and launch it."""

    def __init__(self, gpu: Gpu, node: Node, stream: Stream) -> None:
        graph = gpu.call(api.cuGraphCreate, 0)
        parameters = api.CUDA_KERNEL_NODE_PARAMS(ctypes.addressof(node))
        handle = gpu.call(api.cuGraphAddKernelNode, graph, None, 0, parameters)
        executable = gpu.call(api.cuGraphInstantiate, graph, 0)
        gpu.release_when_idle(self, functools.partial(_destroy, executable, graph), GRAPH_WEIGHT_BYTES)
        self.node = node
        # An update affects only the launches that come after it.
        self.update = bound("cuGraphExecKernelNodeSetParams_v2", int(executable), int(handle), ctypes.addressof(node))
        self.start = bound("cuGraphLaunch", int(executable), stream)
        # The driver would put a graph on another context's default stream, and cannot capture one.
        self.answer = memoryview(word := Word()).cast("B").cast("Q")
        if stream == DEFAULT_STREAM:
            self.ask, self.expected = bound("cuCtxGetCurrent", ctypes.addressof(word)), gpu.context_address
        else:
            self.ask, self.expected = bound("cuStreamIsCapturing", stream, ctypes.addressof(word)), 0


def repeater(gpu: Gpu, plan: Plan, new_node: Callable[[], Node], plain_launch: Callable[[], int]) -> Callable[[], int]:
    """Returns what launches the plan's record, and gives the driver's status. The first launches are plain."""
    record, plain_left = plan.record, PLAIN_LAUNCHES
    graph: KernelGraph | None = None
    in_node: bytearray | None = None  # The record, as the graph's node has it.

    def launch() -> int:
        nonlocal graph, in_node, plain_left
        if graph is None:
            plain_left -= 1
            if not plain_left:
                with contextlib.suppress(DeviceError), gpu.current():  # If memory is short, all launches stay plain.
                    graph = KernelGraph(gpu, new_node(), plan.stream[0])
            return plain_launch()
        if graph.ask() or graph.answer[0] != graph.expected:
            return plain_launch()
        if record != in_node:
            in_node = None  # An interrupt may come between these steps.
            if graph.update():
                return plain_launch()
            in_node = record.copy()
        return graph.start()

    return launch


def _destroy(executable: object, graph: object) -> None:
    api.cuGraphExecDestroy(executable)
    api.cuGraphDestroy(graph)
