"""Checks a tensor's indices against its shape."""

import functools
import operator

from nbgpu.native import Bool, Variable, when
from nbgpu.ptx.indices import IndexCheck
from nbgpu.simulator.codegen.emitter import Emitter
from nbgpu.simulator.codegen.table import emitted
from nbgpu.simulator.state.events import EventKind
from nbgpu.simulator.state.poison import Use
from nbgpu.simulator.state.reporting import log_fault


@emitted(r"nbgpu\.index")
def check_index(emitter: Emitter) -> None:
    check, launch, thread = IndexCheck.of(emitter.instruction), emitter.launch, emitter.thread
    pointer = emitter.read(check.pointer, "u64")
    # Unsigned, so that one comparison catches a negative index too.
    indices = [emitter.demand(item, "u64", Use.GOES_INTO_AN_ADDRESS) for item in check.indices]
    extents = [emitter.read(item, "u64") for item in check.extents]
    with when(functools.reduce(operator.or_, map(operator.ge, indices, extents)), unlikely=True):
        is_waived = Variable(Bool(False))
        with when(launch.waived_loads.address != 0):
            is_waived.value = launch.waived_loads[emitter.pc] != 0
        with when(~is_waived.value):
            log_fault(thread, EventKind.BAD_INDEX, emitter.pc, pointer)
            with when((launch.fault.block == thread.block.number) & (launch.fault.thread == thread.index)):
                for place, value in enumerate([*indices, *extents]):
                    launch.fault_details[place] = value
        emitter.end_unless(is_waived.value)
