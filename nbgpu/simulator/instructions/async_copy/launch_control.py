"""Canceling a cluster that has not started. A request succeeds as long as there is one."""

import numpy as np

from nbgpu.simulator.addresses import in_block
from nbgpu.simulator.codegen.form import Form, Run
from nbgpu.simulator.codegen.table import Operation, address_operand, helper, operation
from nbgpu.simulator.engine.group import Group, MemoryOperation
from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.instructions.async_copy import mbarrier
from nbgpu.simulator.instructions.async_copy.tracking import AsyncActivity, Task
from nbgpu.simulator.instructions.scalar.packing import unpack
from nbgpu.simulator.state.access import Mode

REQUEST = AsyncActivity("a request to cancel a cluster", "Wait at its mbarrier before touching the response.")
# The response is opaque to kernels, so the layout is ours: x, y, z, and whether a cluster was canceled.
RESPONSE_BYTES = 16


def _cancel_cluster(machine: Machine) -> tuple[int, ...]:
    """In a profile each block stands for its own work, and in a cooperative launch all have started."""
    launch = machine.launch
    is_fixed = launch.grid_workspace or any(plugin.needs_lockstep for plugin in machine.plugins)
    if launch.next_block == launch.block_count or is_fixed:
        return 0, 0, 0, 0
    launch.next_block += launch.cluster_size
    launch.blocks_done += launch.cluster_size
    return *machine.block_index(launch.next_block - launch.cluster_size), 1


@helper(
    r"clusterlaunchcontrol\.try_cancel\.async(?:\.shared::cta)?\.mbarrier::complete_tx::bytes"
    r"(\.multicast::cluster::all)?\.b128"
)
def try_cancel(form: Form, to_all: str) -> Run:
    writing = MemoryOperation(address_operand(form.operands[0]), Mode.WRITES, RESPONSE_BYTES, 4)
    readers = [form.address_reader(address_operand(operand), form.opcode.space) for operand in form.operands[:2]]

    def run(group: Group) -> None:
        own = [read(group) for read in readers]
        answers = np.array([[_cancel_cluster(group.machine)] for _ in range(group.count)], np.uint32).view(np.uint8)
        for rank in range(group.machine.launch.cluster_size if to_all else 1):
            response, barrier = (in_block(address, rank) if to_all else address for address in own)
            barriers = mbarrier.locate_barriers(group, form.operands[1], mbarrier.SIGNALLING, barrier)
            task = Task(group, REQUEST)
            task.write(writing, response[:, None], answers)
            mbarrier.signal_later(barriers, task.tokens, np.full(group.count, RESPONSE_BYTES))

    return run


@operation(r"clusterlaunchcontrol\.query_cancel\.is_canceled\.pred\.b128")
def is_canceled() -> Operation:
    return Operation(lambda response: unpack(response, "b32")[3] != 0, ["pred"], ["b128"])


@operation(r"clusterlaunchcontrol\.query_cancel\.get_first_ctaid\.v4\.b32\.b128")
def first_block() -> Operation:
    return Operation(lambda response: unpack(response, "b32"), ["b32"] * 4, ["b128"])


@operation(r"clusterlaunchcontrol\.query_cancel\.get_first_ctaid::([xyz])\.b32\.b128")
def first_block_along(axis: str) -> Operation:
    return Operation(lambda response: unpack(response, "b32")["xyz".index(axis)], ["b32"], ["b128"])
