"""`wgmma`: a warpgroup multiplies tiles in shared memory, asynchronously, into its registers."""

from collections.abc import Callable

import numpy as np

from nbgpu import errors
from nbgpu.dtypes import Array
from nbgpu.ptx.syntax import Operand, Vector
from nbgpu.simulator.codegen.form import Form, Run, Tagged
from nbgpu.simulator.codegen.table import Team, constant, flatten, helper
from nbgpu.simulator.engine.group import Group
from nbgpu.simulator.engine.plugin import plugins_of
from nbgpu.simulator.instructions.async_copy.tracking import Task, queue
from nbgpu.simulator.instructions.tensor import descriptors, elements
from nbgpu.simulator.instructions.tensor.fast_paths import add_products
from nbgpu.simulator.instructions.tensor.fragments import FragmentLayout, mma_layout
from nbgpu.simulator.instructions.tensor.warp_bytes import fragment_reader, fragment_writer
from nbgpu.simulator.reports import LaneFault
from nbgpu.sizes import WARP_SIZE, WARPGROUP_SIZE, WARPGROUP_WARPS

ROWS, WARP_ROWS = 64, 16
INPUT = r"\.(f16|bf16|tf32|e4m3|e5m2|s8|u8|b1)"
WAIT_FIRST = "Commit the product and wait for its group with `gpu::wgmma::wait` first."
MatrixReader = Callable[[Group, Task], Tagged]  # Gives each warp's matrix, or for B each warpgroup's.


@helper(r"wgmma\.fence\.sync\.aligned", Team.WARP)
def fence(form: Form) -> Run:
    return lambda group: None  # The assembler adds any that are missing.


@helper(r"wgmma\.commit_group\.sync\.aligned", Team.WARP)
def commit(form: Form) -> Run:
    return lambda group: queue(group, "wgmma").commit(group)


@helper(r"wgmma\.wait_group\.sync\.aligned", Team.WARP)
def wait(form: Form) -> Run:
    allowed = constant(form.operands[0])
    return lambda group: queue(group, "wgmma").wait(group, allowed)


@helper(
    rf"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(\d+)(\.satfinite)?\.(f16|f32|s32){INPUT}{INPUT}"
    r"(\.satfinite)?(?:\.and\.popc)?",
    Team.WARPGROUP,
)
def multiply(form: Form, n: str, k: str, early: str, kind: str, a_kind: str, b_kind: str, late: str) -> Run:
    d, a, b, adds, *rest = form.operands
    immediates, bits = [constant(operand) for operand in rest], elements.BITS[a_kind]
    sign = immediates[0] * immediates[1] if immediates else 1
    transpose_a, transpose_b = [0, 0, *immediates[2:]][-2:]
    result = mma_layout("c", WARP_ROWS, int(n), kind, elements.BITS[kind])
    if isinstance(a, Vector):
        read_a = _from_registers(form, a, mma_layout("a", WARP_ROWS, int(k), a_kind, bits))
    else:
        a_shape = descriptors.MatrixShape(bool(transpose_a), ROWS, int(k), bits, ROWS // WARP_ROWS)
        read_a = _from_tile(form, a, a_kind, a_shape)
    read_b = _from_tile(form, b, b_kind, descriptors.MatrixShape(bool(transpose_b), int(n), int(k), bits))
    activity = descriptors.activity_of(form, "a `wgmma`", WAIT_FIRST)
    read_adds = form.reader(adds, "pred", "decides whether a `wgmma` accumulates")
    read_d, write = _from_registers(form, d, result), fragment_writer(form, d, *result.registers)

    # The debugger's `on_sums` needs the sums as they were.
    has_fast_path = kind == "f32" and not any(plugin.keeps_block_in_step for plugin in form.plugins)
    sums, places = form.columns_of(flatten([d]), "b32"), result.places.reshape(WARP_SIZE, -1).T.copy()

    def run(group: Group) -> None:
        does_add = _agreed(read_adds(group), "flag for accumulating")[..., None, None, None]
        group.synchronize_warps()
        # Each warp reads its own rows of A and all of B, but one thread's wait counts for the whole warpgroup.
        task = Task(group, activity, group.part(slice(None, None, WARP_SIZE)), WARPGROUP_SIZE)
        (left, bad_a), (right, bad_b) = read_a(group, task), read_b(group, task)
        products = (sign * left).reshape(len(right), 1, ROWS, -1) @ right.swapaxes(-1, -2)
        if has_fast_path and bad_a is None and bad_b is None and (does_add == does_add[0]).all():
            arguments = group.threads, group.count, sums.address, products, places, does_add.item(0)
            group.machine.call(add_products, *arguments)
        else:
            start, bad_start = read_d(group, task) if does_add.any() else (np.zeros(()), None)
            if not does_add.all():
                start, bad_start = np.where(does_add, start, 0), None if bad_start is None else bad_start * does_add
            codes = elements.encode(products.reshape(-1, *result.shape) + start, kind, bool(early or late))
            bad = None
            if any(item is not None for item in (bad_a, bad_b, bad_start)):
                by_warp = None if bad_b is None else bad_b.swapaxes(-1, -2).repeat(WARPGROUP_WARPS, 0)
                bad = elements.spoiled(bad_a, by_warp, bad_start)
            write(group, held := result.distribute(codes, bad))
            for plugin in plugins_of(group.machine):
                plugin.on_sums(group.machine, group.pc, group.threads, (left, right, start), held.data, kind)
        queue(group, "wgmma").add(task)

    return run


def _from_registers(form: Form, operand: Operand, layout: FragmentLayout) -> MatrixReader:
    read_held = fragment_reader(form, operand, *layout.registers)

    def read(group: Group, task: Task) -> Tagged:
        held = read_held(group)
        return elements.decode(layout.codes(held), layout.kind), layout.poison(held)

    return read


def _from_tile(form: Form, operand: Operand, kind: str, shape: descriptors.MatrixShape) -> MatrixReader:
    read_descriptor = form.reader(operand, "u64", "goes into a matrix descriptor")

    def read(group: Group, task: Task) -> Tagged:
        words = _agreed(read_descriptor(group), "descriptor")
        own = words[:: WARPGROUP_WARPS // shape.shares]  # All the warps read B.
        codes, bad = descriptors.read(task, own, descriptors.of_wgmma, shape)
        return elements.decode(codes, kind)[:, None], None if bad is None else bad[:, None]

    return read


def _agreed(value: Array, what: str) -> Array:
    """Returns each warp's value, which all of its warpgroup must share."""
    by_warpgroup = value.reshape(-1, WARPGROUP_SIZE)
    if (differs := (by_warpgroup != by_warpgroup[:, :1]).any(axis=1)).any():
        headline = f"runs a `wgmma` whose {what} differs within a warpgroup"
        cure = "All 128 threads pass the same one: work it out from `threadIdx.x / 128`, not from the warp or the lane."
        raise LaneFault.plain(differs.repeat(WARPGROUP_SIZE), errors.BadSync, headline, cure)
    return value[::WARP_SIZE]
