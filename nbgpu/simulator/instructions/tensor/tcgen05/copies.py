"""The tensor core's other work, `tcgen05.cp` and `shift`, and `tcgen05.commit`, which signals its completion."""

import numpy as np

from nbgpu import errors
from nbgpu.faults import NotSimulated
from nbgpu.simulator.addresses import SHARED_BASE, in_block
from nbgpu.simulator.codegen import array_poison
from nbgpu.simulator.codegen.form import Form, Run
from nbgpu.simulator.codegen.table import helper
from nbgpu.simulator.engine.group import Group
from nbgpu.simulator.instructions.async_copy import mbarrier
from nbgpu.simulator.instructions.async_copy.tracking import AsyncActivity, queue
from nbgpu.simulator.instructions.tensor import descriptors
from nbgpu.simulator.instructions.tensor.tcgen05.jobs import QUEUE, CoreJob, issues
from nbgpu.simulator.instructions.tensor.tcgen05.patches import Issuers, split_address, tensor_address_reader
from nbgpu.simulator.instructions.tensor.tcgen05.tensor_memory import TensorMemory
from nbgpu.simulator.instructions.tensor.tcgen05.uses import AFTER_COMMIT, TensorUse, UseKind
from nbgpu.sizes import WARP_SIZE

SHIFT = AsyncActivity("a shift", AFTER_COMMIT)
COPYING = TensorUse(UseKind.CORE_WRITE, "starts a copy to", "started a copy to")
SHIFTING = TensorUse(UseKind.CORE_WRITE, "starts to shift", "started to shift")
SHIFTED_COLUMNS = 8
# Which run of the source's rows each quarter gets.
RUNS = {"": [0, 1, 2, 3], "warpx4": [0, 0, 0, 0], "warpx2::02_13": [0, 1, 0, 1], "warpx2::01_23": [0, 0, 1, 1]}
MULTICAST = r"(\.warpx4|\.warpx2::02_13|\.warpx2::01_23)?"


@helper(rf"tcgen05\.cp\.cta_group::([12]){MULTICAST}\.(\d+)x(128|256)b{MULTICAST}(?:\.b8x16\.b([46])x16_p(?:32|64))?")
def copy(form: Form, blocks: str, early: str, rows: str, row_bits: str, late: str, packed_bits: str) -> Run:
    runs = RUNS[early or late]
    lanes, columns = int(rows) // (max(runs) + 1), int(row_bits) // 32
    read_address = tensor_address_reader(form, form.operands[0])
    read_descriptor = form.reader(form.operands[1], "u64", "steers a copy")
    activity = descriptors.activity_of(form, "a copy to tensor memory", AFTER_COMMIT)

    def run(group: Group) -> None:
        for issuers, (address, word) in issues(group, int(blocks), [read_address(group), read_descriptor(group)]):
            job = CoreJob(issuers, int(blocks), activity)
            data, bad = job.read_rows(word, int(rows), 4 * columns, int(packed_bits or 8))
            data = np.ascontiguousarray(data << 2 if packed_bits == "4" else data)  # Into the middle of its byte.
            cells = data.view(np.uint32).reshape(len(data), -1, lanes, columns)
            if bad is not None:
                bad = array_poison.of_bytes(bad.reshape(*cells.shape, 4))[:, runs].swapaxes(-1, -2)
            job.write(job.patch(address, columns, COPYING, lanes), cells[:, runs].swapaxes(-1, -2), bad)

    return run


@helper(r"tcgen05\.shift(?:\.down)?\.cta_group::([12])(?:\.down)?")
def shift(form: Form, blocks: str) -> Run:
    """The ISA gives no direction. CuTe refills the last lane of each quarter afterwards, so lanes take the next's."""
    read_address = tensor_address_reader(form, form.operands[0])
    sources = np.minimum(np.arange(WARP_SIZE) + 1, WARP_SIZE - 1)

    def run(group: Group) -> None:
        for issuers, (address,) in issues(group, int(blocks), [read_address(group)]):
            if split_address(address)[0] in (32, 64, 96):
                raise NotSimulated(issuers.site, "a `tcgen05.shift` from a lane other than 0")
            job = CoreJob(issuers, int(blocks), SHIFT)
            patch = job.patch(address, SHIFTED_COLUMNS, SHIFTING)
            job.write(patch, *(table[..., sources] for table in job.read(patch)))

    return run


@helper(r"tcgen05\.commit\.cta_group::[12]\.mbarrier::arrive::one(?:\.shared::cluster|\.multicast::cluster)*\.b64")
def commit(form: Form) -> Run:
    # Triton gives a shared address where the ISA asks for a generic one. Their lower halves agree.
    read_address = tensor_address_reader(form, form.operands[0])
    read_mask = form.reader(form.operands[1], "u16", "picks blocks") if form.operands[1:] else None

    def run(group: Group) -> None:
        size, addresses = group.machine.launch.cluster_size, read_address(group).astype(np.int64) + SHARED_BASE
        targets = [(addresses, np.ones(group.count, bool))]
        if read_mask:
            masks = read_mask(group).astype(np.int64)
            if (is_bad := masks >> size != 0).any():
                at = int(np.argmax(is_bad))
                headline = f"commits to the blocks in the mask {masks[at]:#b}, but its cluster has only {size}"
                raise Issuers.of(group).fault(errors.OutOfBounds, headline, "Bit r stands for rank r.", at)
            targets = [(in_block(addresses, rank), masks >> rank & 1 == 1) for rank in range(size)]
        barriers = [
            mbarrier.locate_barriers(group, form.operands[0], mbarrier.SIGNALLING, *target) for target in targets
        ]
        for thread in group.threads.tolist():
            group.machine.service(TensorMemory).uncommitted.pop(thread, None)
        tokens = queue(group, QUEUE).finish(group)
        for accesses, (_, is_named) in zip(barriers, targets):
            mbarrier.signal_later(accesses, tokens[is_named])

    return run
