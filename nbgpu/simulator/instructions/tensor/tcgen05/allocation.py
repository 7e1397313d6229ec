"""`tcgen05.alloc`, `dealloc` and `relinquish_alloc_permit`."""

import numpy as np

from nbgpu import errors
from nbgpu.simulator.codegen.form import Form, Run
from nbgpu.simulator.codegen.table import Team, address_operand, helper
from nbgpu.simulator.engine.group import Accesses, Group, MemoryOperation
from nbgpu.simulator.instructions.tensor.tcgen05.patches import Issuers, require_pairs
from nbgpu.simulator.instructions.tensor.tcgen05.tensor_memory import TensorMemory
from nbgpu.simulator.state.access import Mode
from nbgpu.sizes import WARP_SIZE

BLOCKS = r"\.cta_group::([12])\.sync\.aligned"
SIZES = "sizes an allocation"


@helper(rf"tcgen05\.alloc{BLOCKS}(?:\.shared::cta)?\.b32", Team.WARP)
def allocate(form: Form, blocks: str) -> Run:
    operand = address_operand(form.operands[0])
    writing, read_address = MemoryOperation(operand, Mode.WRITES, 4, 4), form.address_reader(operand, form.opcode.space)
    read_count = form.reader(form.operands[1], "u32", SIZES)

    def run(group: Group) -> None:
        warps, memory = Issuers.of(group, WARP_SIZE), group.machine.service(TensorMemory)
        require_pairs(warps, int(blocks))
        counts, addresses = warps.pick(read_count(group)), read_address(group)
        fits = memory.fits(warps, counts)
        goes_on = fits.repeat(WARP_SIZE)
        accesses = Accesses(group, writing, addresses[goes_on], group.threads[goes_on])
        if not fits.all():
            memory.wait_for_room(group.part(~goes_on), warps.only(~fits), counts[~fits][0])
        warps, places = warps.only(fits), accesses.offsets[::WARP_SIZE]
        if len(again := np.flatnonzero(np.diff(places) == 0)):
            headline = "allocates tensor memory in more than one warp, each time for the same variable"
            cure = "One warp allocates for its whole block, as with `if (gpu::warp_id() == 0)`."
            raise warps.fault(errors.KernelFault, headline, cure, again[0] + 1)
        accesses.group.synchronize_warps()
        accesses.part(np.arange(0, accesses.count, WARP_SIZE)).write(memory.allocate(warps, counts[fits]))
        accesses.group.synchronize_warps()

    return run


@helper(rf"tcgen05\.dealloc{BLOCKS}\.b32", Team.WARP)
def free(form: Form, blocks: str) -> Run:
    read_address = form.reader(form.operands[0], "u32", "goes into an address")
    read_count = form.reader(form.operands[1], "u32", SIZES)

    def run(group: Group) -> None:
        everyone = Issuers.of(group, WARP_SIZE)
        group.synchronize_warps()
        for warps, values in everyone.alike(everyone.pick(read_address(group)), everyone.pick(read_count(group))):
            group.machine.service(TensorMemory).free(warps, *values)

    return run


@helper(rf"tcgen05\.relinquish_alloc_permit{BLOCKS}", Team.WARP)
def stop_allocating(form: Form, blocks: str) -> Run:
    return lambda group: group.machine.service(TensorMemory).stop_allocating(Issuers.of(group, WARP_SIZE))
