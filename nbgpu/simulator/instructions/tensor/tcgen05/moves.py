"""`tcgen05.ld` and `st`, which move values between a warp's registers and its quarter of tensor memory."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from nbgpu import errors
from nbgpu.dtypes import Array
from nbgpu.ptx.syntax import Operand
from nbgpu.simulator.codegen import array_poison
from nbgpu.simulator.codegen.form import Form, Run
from nbgpu.simulator.codegen.table import Team, Unknown, constant, flatten, helper
from nbgpu.simulator.engine.group import Group
from nbgpu.simulator.exemptions import Exemption
from nbgpu.simulator.instructions.async_copy.tracking import AsyncActivity, queue
from nbgpu.simulator.instructions.tensor.tcgen05.patches import (
    QUARTERS,
    Issuers,
    Patch,
    split_address,
    started,
    tensor_address_reader,
)
from nbgpu.simulator.instructions.tensor.tcgen05.tensor_memory import TensorMemory, with_origin
from nbgpu.simulator.instructions.tensor.tcgen05.uses import TensorUse, UseKind
from nbgpu.simulator.state.poison import PoisonCause
from nbgpu.sizes import WARP_SIZE

# For each shape: the registers in one repeat, and the lane and the column of register j of thread t.
SHAPES: dict[str, tuple[int, Callable[[Array, Array], tuple[Array, Array]]]] = {
    "32x32b": (1, lambda t, j: (t, j)),
    "16x32bx2": (1, lambda t, j: (t % 16, j)),
    "16x64b": (1, lambda t, j: (t // 4 + t % 2 * 8, 2 * j + t // 2 % 2)),
    "16x128b": (2, lambda t, j: (t // 4 + j % 2 * 8, j // 2 * 4 + t % 4)),
    "16x256b": (4, lambda t, j: (t // 4 + j // 2 % 2 * 8, j // 4 * 8 + t % 4 * 2 + j % 2)),
}
MOVE = rf"\.sync\.aligned\.({'|'.join(SHAPES)})\.x(\d+)(\.(?:un)?pack::16b)?\.b32"
USES = {"ld": TensorUse(UseKind.LOAD, "loads", "loaded"), "st": TensorUse(UseKind.STORE, "stores to", "stored to")}
SIGNALS = (
    "barrier",
    "barrier.cluster.arrive",
    "barrier.cluster.wait",
    "mbarrier.arrive",
    "mbarrier.arrive_drop",
    "tcgen05.mma",
)
Index = tuple[Array, Array, Array]  # Of cells. The axes are warps, threads, registers, and their halves if packed.


def _mover(
    form: Form, name: str, shape: str, repeats: str, packs: str, address: Operand, registers: list[Operand]
) -> Callable[[Group], Iterator[tuple[Issuers, Index]]]:
    """Returns a function that checks a move, and yields each set of warps with the cells that it touches."""
    per_repeat, layout = SHAPES[shape]
    if len(registers) != per_repeat * int(repeats):
        raise Unknown
    thread, register = np.indices((WARP_SIZE, len(registers), 1))[:2]
    lanes, columns = layout(thread, register)
    columns = 2 * columns + np.arange(2) if packs else columns
    offsets, width, height = [0], int(columns.max()) + 1, int(lanes.max()) + 1
    if shape == "16x32bx2":
        offsets.append(constant(form.operands[2 if name == "ld" else 1]))
        columns = columns + thread // 16 * offsets[1]
    read_address, use = tensor_address_reader(form, address), USES[name]
    may_omit_lanes = name == "ld" and Exemption.IMPLIED_LANES.applies_under(form.plugins)
    may_omit_wait = name == "ld" and Exemption.USED_TENSOR_LOAD.applies_under(form.plugins)
    ends_at_once = may_omit_wait and _is_used_before_any_signal(form)

    def move(group: Group) -> Iterator[tuple[Issuers, Index]]:
        everyone = Issuers.of(group, WARP_SIZE)
        group.synchronize_warps(orders_memory=False)  # One lane may have waited for them all.
        addresses = _warp_addresses(everyone, read_address(group), height, use.doing, may_omit_lanes)
        for warps, (within_quarter,) in everyone.alike(addresses & 0x1FFFFF):
            lane, column = split_address(within_quarter)
            task, quarters = warps.start(AsyncActivity(use.doing, ""), WARP_SIZE), warps.own_quarters
            start = started(task)
            for first in (column + offset for offset in offsets):
                patch = Patch(warps, quarters, slice(first, first + width), slice(lane, lane + height))
                group.machine.service(TensorMemory).touch(patch, use, (start, start if ends_at_once else task.tokens))
            queue(group, f"tcgen05.{name}").add(task)
            yield warps, (quarters[:, None, None, None], column + columns, lane + lanes)

    return move


def _is_used_before_any_signal(form: Form) -> bool:
    results, instructions = set(form.instruction.writes), form.routine.function.body.instructions
    following = itertools.dropwhile(lambda item: item.line <= form.instruction.line, instructions)
    before_signal = itertools.takewhile(
        lambda item: item.decoded.name not in SIGNALS and "wait::ld" not in item.opcode, following
    )
    return any(item.decoded.name != "mov" and results.intersection(item.reads) for item in before_signal)


def _warp_addresses(warps: Issuers, addresses: Array, height: int, verb: str, may_omit_lanes: bool) -> Array:
    by_warp = addresses.reshape(-1, WARP_SIZE).astype(np.int64)
    if (differs := (by_warp != by_warp[:, :1]).any(axis=1)).any():
        headline = f"{verb} tensor memory at an address that differs among the lanes of a warp"
        cure = "All 32 give the address of the warp's first lane and column; the shape spreads the cells over them."
        raise warps.fault(errors.KernelFault, headline, cure, int(np.argmax(differs)))
    lanes, own = (by_warp[:, 0] >> 16) % (QUARTERS * WARP_SIZE), warps.own_quarters % QUARTERS * WARP_SIZE
    lanes = np.where(may_omit_lanes & (lanes == 0), own, lanes)
    if (is_outside := (lanes < own) | (lanes + height > own + WARP_SIZE)).any():
        at = int(np.argmax(is_outside))
        headline = f"{verb} lanes {lanes[at]} to {lanes[at] + height - 1} of tensor memory, "
        headline += f"but its warp reaches only lanes {own[at]} to {own[at] + WARP_SIZE - 1}"
        cure = "Warp w has the 32 lanes from 32 * (w % 4), and must put that lane in the upper half of the address."
        raise warps.fault(errors.OutOfBounds, headline, cure, at)
    if (is_askew := lanes % height != 0).any():
        at = int(np.argmax(is_askew))
        headline = f"{verb} tensor memory from lane {lanes[at]}"
        raise warps.fault(errors.Misaligned, headline, "A shape of 16 lanes starts at a multiple of 16.", at)
    return by_warp[:, 0]


@helper(rf"tcgen05\.ld{MOVE}", Team.WARP)
def load(form: Form, shape: str, repeats: str, packs: str) -> Run:
    registers = flatten(form.operands[:1])
    move = _mover(form, "ld", shape, repeats, packs, form.operands[1], registers)
    write = form.table_writer(registers, "b32")

    def run(group: Group) -> None:
        memory, size = group.machine.service(TensorMemory), (group.count // WARP_SIZE, WARP_SIZE, len(registers))
        if memory.postpone_load(group):
            return
        values, poisons = np.empty(size, np.uint32), np.zeros(size, np.int64)
        for warps, index in move(group):
            cells, rows = memory.cells[index], warps.places // WARP_SIZE
            values[rows] = cells[..., 0] & 0xFFFF | cells[..., 1] << 16 if packs else cells[..., 0]
            if (bad := with_origin(memory.poison[index], warps, PoisonCause.UNWRITTEN_TENSOR_MEMORY)) is not None:
                flags = bad[..., 0] & 3 | (bad[..., 1] & 3) << 2 if packs else bad[..., 0] & 0xF
                poisons[rows] = array_poison.with_flags(bad.max(axis=-1), flags)
        write(group, values, poisons if poisons.any() else None)

    return run


@helper(rf"tcgen05\.st{MOVE}", Team.WARP)
def store(form: Form, shape: str, repeats: str, unpacks: str) -> Run:
    registers = flatten(form.operands[-1:])
    move = _mover(form, "st", shape, repeats, unpacks, form.operands[0], registers)
    read = form.table_reader(registers, "b32")

    def run(group: Group) -> None:
        memory, (table, poison) = group.machine.service(TensorMemory), read(group)
        values = table.reshape(-1, WARP_SIZE, len(registers), 1)
        bad = np.zeros(values.shape, np.int64) if poison is None else poison.reshape(values.shape)
        if unpacks:
            values, bad = values.view(np.uint16), array_poison.with_flags(bad, bad >> np.array([0, 2]) & 3)
        for warps, index in move(group):
            rows = warps.places // WARP_SIZE
            memory.cells[index], memory.poison[index] = values[rows], bad[rows]

    return run


@helper(r"tcgen05\.wait::(ld|st)\.sync\.aligned", Team.WARP)
def wait(form: Form, name: str) -> Run:
    return lambda group: queue(group, f"tcgen05.{name}").wait(group, None)
