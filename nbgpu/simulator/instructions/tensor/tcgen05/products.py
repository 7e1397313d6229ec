"""`tcgen05.mma`. Each quarter of tensor memory gets the product of its own rows of A with some columns of B."""

from typing import NamedTuple

import numpy as np

from nbgpu import errors
from nbgpu.dtypes import Array
from nbgpu.faults import NotSimulated
from nbgpu.ptx.syntax import Address, Operand, Vector
from nbgpu.simulator.codegen import array_poison
from nbgpu.simulator.codegen.form import Form, Reader, Run, Tagged
from nbgpu.simulator.codegen.table import Unknown, flatten, helper
from nbgpu.simulator.engine.group import Group
from nbgpu.simulator.engine.plugin import plugins_of
from nbgpu.simulator.instructions.tensor import descriptors, elements
from nbgpu.simulator.instructions.tensor.elements import BITS
from nbgpu.simulator.instructions.tensor.tcgen05.jobs import CoreJob, issues
from nbgpu.simulator.instructions.tensor.tcgen05.kinds import (
    KINDS,
    BadDescriptor,
    DecodedProduct,
    Factor,
    decode_product,
)
from nbgpu.simulator.instructions.tensor.tcgen05.patches import QUARTERS, split_address, tensor_address_reader
from nbgpu.simulator.instructions.tensor.tcgen05.tensor_memory import with_origin
from nbgpu.simulator.instructions.tensor.tcgen05.uses import AFTER_COMMIT, TensorUse, UseKind
from nbgpu.simulator.state.poison import PoisonCause
from nbgpu.sizes import WARP_SIZE, ceil_div

DEPTH_BYTES = 32
READING = TensorUse(UseKind.CORE_READ, "starts an MMA that reads", "started an MMA that reads")
WRITING = TensorUse(UseKind.CORE_WRITE, "starts an MMA that writes", "started an MMA that writes")


class Operands(NamedTuple):
    """The values of an instruction's operands."""

    d: int
    a: int
    b: int
    descriptor: int
    accumulates: int
    scale_addresses: list[int]
    skipped_lanes: list[int]
    halvings: int


class Multiplier:
    """Runs one `tcgen05.mma`: reads A, B and their scales, and writes D."""

    def __init__(self, form: Form, blocks: int, scales_per_row: int) -> None:
        self._blocks, self._scales_per_row = blocks, scales_per_row
        self._is_a_in_tensor_memory = isinstance(form.operands[1], Address)

    def multiply(self, job: CoreJob, product: DecodedProduct, operands: Operands) -> None:
        # With 64 rows, one block uses half of each quarter's lanes; each of a pair folds D's right half under its left.
        is_short = product.m == 64 * self._blocks
        is_folded, lanes = is_short and self._blocks == 2, 16 if is_short and self._blocks == 1 else WARP_SIZE
        (a, bad_a), (b, bad_b) = self._a(job, product, operands, lanes), self._b(job, product, operands, is_folded)
        if product.scales:
            # A quarter finds the scales of its rows in a column of their own.
            own = (slice(None), np.arange(QUARTERS), np.arange(QUARTERS) % (2 if is_folded else QUARTERS))
            rows = product.m // self._blocks
            scales, bad = self._scales(job, product, product.a, operands.scale_addresses[0], rows)
            a, bad_a = a * scales[own], _either(bad_a, None if bad is None else bad[own])
            count = b.shape[2]
            scales, bad = self._scales(job, product, product.b, operands.scale_addresses[1], count)
            b = b * scales.reshape(*scales.shape[:2], -1, b.shape[-1])[:, :, :count]
            bad_b = _either(bad_b, None if bad is None else bad.reshape(*bad.shape[:2], -1, 1)[:, :, :count])
        patch = job.patch(operands.d, b.shape[2], WRITING, lanes)
        total, sums, bad_c = b @ a.swapaxes(-1, -2), np.zeros(()), None
        if product.a.is_negated != product.b.is_negated:
            total = -total
        if operands.accumulates or any(operands.skipped_lanes):
            old, old_bad = job.read(patch)
        if operands.accumulates:
            size_bytes = BITS[product.sums] // 8
            sums = elements.decode(old.astype(f"u{size_bytes}", copy=False), product.sums)
            total += sums * 2.0**-operands.halvings if operands.halvings else sums
            if (bad_c := with_origin(old_bad, job.issuers, PoisonCause.UNWRITTEN_SUMS)) is not None:
                bad_c = array_poison.with_flags(bad_c, bad_c & (1 << size_bytes) - 1)
        cells, bad = elements.encode(total, product.sums, product.saturates), None
        for plugin in plugins_of((group := job.issuers.group).machine):
            plugin.on_sums(group.machine, group.pc, job.issuers.threads, (a, b, sums), cells, product.sums)
        if any(item is not None for item in (bad_a, bad_b, bad_c)):
            bad = elements.spoiled(bad_b, None if bad_a is None else bad_a.swapaxes(-1, -2), bad_c)
        if any(operands.skipped_lanes):
            masks = np.resize(operands.skipped_lanes, (len(cells), QUARTERS, 1, 1))
            is_skipped = masks >> np.arange(WARP_SIZE)[patch.lanes] & 1 == 1
            cells, bad = np.where(is_skipped, old, cells), np.where(is_skipped, old_bad, 0 if bad is None else bad)
        job.write(patch, cells, bad)

    def _a(self, job: CoreJob, product: DecodedProduct, operands: Operands, lanes: int) -> Tagged:
        """Returns values by block, quarter, lane and depth."""
        if not self._is_a_in_tensor_memory:
            rows = product.m // self._blocks
            values, bad = self._from_shared(job, product, product.a, operands.a, rows)
            by_lane = np.arange(QUARTERS * lanes).reshape(QUARTERS, lanes) % rows
            return values[:, by_lane], None if bad is None else bad[:, by_lane]
        if product.a.is_mn_major:
            raise BadDescriptor("A is MN-major, but in tensor memory it must be K-major.")
        if lanes < WARP_SIZE and split_address(operands.a)[0] != split_address(operands.d)[0]:
            headline = "starts an MMA whose A and D lie in different lanes of tensor memory"
            raise job.issuers.fault(errors.Misaligned, headline, "With M = 64, both start at lane 0, or both at 16.")
        cells, bad = job.read(job.patch(operands.a, DEPTH_BYTES // 4, READING, lanes))
        bits = _container_bits(product, product.a)
        codes = elements.split(cells.swapaxes(-1, -2), bits)
        if bits > BITS[product.a.element] == 4:  # It lies in the middle of its byte.
            codes = codes >> 2
        row_poison = with_origin(bad.max(axis=2)[..., None], job.issuers, PoisonCause.UNWRITTEN_OPERAND)
        return elements.decode(codes, product.a.element), row_poison

    def _b(self, job: CoreJob, product: DecodedProduct, operands: Operands, is_folded: bool) -> Tagged:
        """Returns values by block, quarter (or one for all), column and depth."""

        def arrange(table: Array) -> Array:
            halves = table.reshape(-1, self._blocks, *table.shape[1:])
            whole = halves.repeat(2, axis=1) if is_folded else halves.reshape(len(halves), 1, product.n, -1)
            return whole.repeat(self._blocks, axis=0)

        values, bad = self._from_shared(job, product, product.b, operands.b, product.n // self._blocks)
        return arrange(values), None if bad is None else arrange(bad)

    def _from_shared(self, job: CoreJob, product: DecodedProduct, factor: Factor, word: int, count: int) -> Tagged:
        bits = _container_bits(product, factor)
        if bits > BITS[factor.element]:
            codes, bad = job.read_rows(word, count, DEPTH_BYTES, BITS[factor.element])
            bad = None if bad is None else bad.max(axis=-1, keepdims=True)
        else:
            operand = descriptors.MatrixShape(factor.is_mn_major, count, _depth(product), bits)
            codes, bad = job.read_operand(word, operand)
        return elements.decode(codes, factor.element), bad

    def _scales(self, job: CoreJob, product: DecodedProduct, factor: Factor, address: int, count: int) -> Tagged:
        """Returns each element's scale, by block, quarter, column, lane and depth."""
        cells, bad = job.read(job.patch(address, ceil_div(count, WARP_SIZE), READING))
        chosen = factor.scale_byte + np.arange(self._scales_per_row)
        values = elements.decode(cells[..., None].view(np.uint8)[..., chosen], product.scales)
        bad = array_poison.with_flags(bad, bad & (1 << chosen).sum())[..., None]
        covered = _depth(product) // self._scales_per_row
        return values.repeat(covered, axis=-1), with_origin(bad, job.issuers, PoisonCause.UNWRITTEN_OPERAND)


def _container_bits(product: DecodedProduct, factor: Factor) -> int:
    return 4 if product.is_dense else max(BITS[factor.element], 8)


def _depth(product: DecodedProduct) -> int:
    return 8 * DEPTH_BYTES // _container_bits(product, product.a)


def _either(first: Array | None, second: Array | None) -> Array | None:
    return first if second is None else array_poison.first_of([first, second])


def _scales_per_row(kind: str, vector: str) -> int:
    if not kind.startswith("mx"):
        return 0
    return 4 if vector in ("scale_vec::4X", "block16") else 1 if kind == "mxf8f6f4" else 2


@helper(
    rf"tcgen05\.mma\.cta_group::([12])\.kind::({'|'.join(KINDS)})(?:\.collector::a::\w+)?(?:\.block_scale)?"
    r"(\.scale_vec::[124]X|\.block16|\.block32)?(?:\.collector::a::\w+)?"
)
def multiply(form: Form, blocks_text: str, kind: str, vector: str) -> Run:
    blocks, scales_per_row = int(blocks_text), _scales_per_row(kind, vector)
    d, a, b, descriptor, *rest = form.operands
    scales = [rest.pop(0), rest.pop(0)] if scales_per_row else []
    masks = flatten([rest.pop(0)]) if isinstance(rest[0], Vector) else []

    def reader(operand: Operand, held: str) -> Reader:
        if isinstance(operand, Address):
            return tensor_address_reader(form, operand)
        return form.reader(operand, held, "steers an MMA")

    readers = list(map(reader, (d, a, b, descriptor, rest[0]), ("u32", "u64", "u64", "u32", "pred")))
    readers += [reader(operand, "u32") for operand in (*scales, *masks, *rest[1:])]
    multiplier = Multiplier(form, blocks, scales_per_row)
    activity = descriptors.activity_of(form, "an MMA", AFTER_COMMIT)

    def run(group: Group) -> None:
        for issuers, values in issues(group, blocks, [read(group) for read in readers]):
            d, a, b, descriptor, accumulates, *more = values
            halvings = more.pop() if rest[1:] else 0
            operands = Operands(d, a, b, descriptor, accumulates, more[: len(scales)], more[len(scales) :], halvings)
            try:
                product = decode_product(descriptor, kind, blocks, scales_per_row)
                multiplier.multiply(CoreJob(issuers, blocks, activity), product, operands)
            except BadDescriptor as complaint:
                headline = f"starts an MMA with the bad instruction descriptor {descriptor:#010x}"
                raise issuers.fault(errors.KernelFault, headline, str(complaint)) from None
            except Unknown as unknown:
                raise NotSimulated(issuers.site, str(unknown)) from None
            operations = 2 * product.m * product.n * _depth(product)
            for plugin in plugins_of(group.machine):
                plugin.on_matrix_product(group.machine, group.pc, issuers.threads, product.a.element, operations)

    return run
