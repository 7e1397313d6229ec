"""The kernels that can make a matrix product, and how each is launched."""

import math
from typing import Any, NamedTuple, Protocol, Self

from nbgpu.dtypes import DType
from nbgpu.info import Info
from nbgpu.kernels.operand import FLOAT, Operand
from nbgpu.kernels.plans import (
    BARRIER_BYTES,
    GROUP_ROWS,
    WARP_ROWS,
    Launch,
    Plan,
    Target,
    instance,
    power_of_two,
    template,
    tensor_map,
)
from nbgpu.kernels.product_costs import ProductTiling, usable_sms
from nbgpu.kernels.staging import after_copies, with_aligned_rows
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.kernel import Kernel
from nbgpu.runtime.tensor_map import TensorMap
from nbgpu.sizes import WARP_SIZE, WARPGROUP_SIZE, ceil_div

SWIZZLE_BYTES = 128
MOST_STAGES = 8
CONSUMER_REGISTERS = {1: 255, 2: 232, 3: 160}  # By the number of warpgroups, as `become_consumer` gives them.
LANE_REGISTERS = 512  # What the warpgroups on an SM share, for each of their threads.
OTHER_REGISTERS = 32  # What a thread needs besides its sums.
ADD_THREADS = 256


class Product(NamedTuple):
    """Each operand is (outer, inner, M or N, K), and one of its last two axes is contiguous. Scales have a K of 1."""

    target: Target
    a: Operand
    b: Operand
    a_scales: Operand
    b_scales: Operand
    out_type: DType
    is_scaled: bool
    is_swapped: bool = False  # The kernel makes the transpose of the caller's product, and stores it transposed.
    slices: int = 1

    @property
    def m(self) -> int:
        return self.a.shape[2]

    @property
    def n(self) -> int:
        return self.b.shape[2]

    @property
    def k(self) -> int:
        return self.a.shape[3]

    @property
    def batches(self) -> int:
        return self.a.shape[0] * self.a.shape[1]

    @property
    def written_type(self) -> DType:
        return FLOAT if self.slices > 1 else self.out_type

    @property
    def out(self) -> Operand:
        """What the kernel writes. Slices each have their own, and lie along the outer axis of batches."""
        sides = (self.n, self.m) if self.is_swapped else (self.m, self.n)
        shape = (self.slices * self.a.shape[0], self.a.shape[1], *sides)
        return Operand.dense(shape, self.written_type)

    def tiles(self, rows: int, columns: int) -> int:
        return self.batches * self.slices * ceil_div(self.m, rows) * ceil_div(self.n, columns)

    def swapped(self) -> Self:
        a, b, a_scales, b_scales = self[1:5]
        return self._replace(a=b, b=a, a_scales=b_scales, b_scales=a_scales, is_swapped=not self.is_swapped)

    def for_tma(self) -> Self:
        """Returns it with operands that TMA can load and the tensor cores can take: fp8 must run along K."""

        def aligned(x: Operand) -> Operand:
            if is_along_k(x) or self.is_scaled:
                return with_aligned_rows(x)
            return with_aligned_rows(x.transposed()).transposed()

        return self._replace(a=aligned(self.a), b=aligned(self.b))

    def launcher(self, kernel: Kernel, blocks: int, threads: int, takes_scales: bool = True, **options: Any) -> Launch:
        """Returns what takes A, B and C, and then any scales. The last argument is `Problem` in matmul.cuh."""
        strides = (x.strides for x in self[1:5])
        problem = (self.m, self.n, self.k, *self.a.shape[:2], self.slices, *strides)
        unused = (None, None, 1.0) if takes_scales and not self.is_scaled else ()
        return self.target.launcher(kernel, blocks, threads, *unused, problem, **options)


def is_along_k(x: Operand) -> bool:
    (rows, depth), (row_stride, stride) = x.shape[2:], x.strides[2:]
    return stride == 1 if depth > 1 else row_stride != 1 or rows == 1


def width_of(x: Operand) -> int:
    """Returns how many elements one load can take."""
    x = in_memory(x)
    return x.width(x.shape[3], *x.strides[:3])


def in_memory(x: Operand) -> Operand:
    """Returns it with its contiguous axis last."""
    return x if is_along_k(x) else x.transposed()


def _order(x: Operand) -> str:
    return "Major::k" if is_along_k(x) else "Major::mn"


def _tile_map(x: Operand, extent: int, depth: int, share: int = 1) -> TensorMap:
    """Returns the map that fills an `OperandTile`, or a share of its rows."""
    rows, columns = (extent, depth) if is_along_k(x) else (depth, extent)
    return tensor_map(in_memory(x), rows // share, math.gcd(columns, SWIZZLE_BYTES // x.dtype.itemsize))


class Design(Protocol):
    def bind(self, product: Product) -> Launch: ...


class Hopper(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int = 128
    cluster: int = 1
    blocks_per_sm: int = 1

    @property
    def groups(self) -> int:
        return self.rows // GROUP_ROWS

    @property
    def threads(self) -> int:
        moves_registers = self.groups > 1 and self.blocks_per_sm == 1
        return self.groups * WARPGROUP_SIZE + (WARPGROUP_SIZE if moves_registers else WARP_SIZE)

    def has_registers_for(self, sets_of_sums: float) -> bool:
        """The assembler wants one set to fit in the registers that a thread starts with."""
        at_start = LANE_REGISTERS // ceil_div(self.blocks_per_sm * self.threads, WARPGROUP_SIZE)
        later = CONSUMER_REGISTERS[self.groups] if self.blocks_per_sm == 1 else at_start
        return self.columns / 2 + OTHER_REGISTERS <= min(at_start, later - (sets_of_sums - 1) * self.columns / 2)

    def panel_columns(self, out_bytes: int) -> int:
        return math.gcd(self.columns, SWIZZLE_BYTES // out_bytes)

    def shared_bytes(self, out_bytes: int, stages: int) -> int:
        panel_bytes = self.rows * self.panel_columns(out_bytes) * out_bytes
        return stages * (self.rows + self.columns) * self.depth_bytes + 2 * panel_bytes + BARRIER_BYTES

    def tiling(self, info: Info, element_bytes: int, out_bytes: int) -> ProductTiling:
        rows, columns, depth_bytes, cluster, blocks_per_sm = self
        room_bytes = info.shared_memory_per_multiprocessor // blocks_per_sm - info.reserved_shared_bytes
        stages = min((room_bytes - self.shared_bytes(out_bytes, 0)) // ((rows + columns) * depth_bytes), MOST_STAGES)
        defers = element_bytes == out_bytes == 2 and blocks_per_sm == 1 and self.has_registers_for(1.5)
        return ProductTiling(rows, columns, depth_bytes // element_bytes, stages, blocks_per_sm, cluster, defers)

    def bind(self, product: Product) -> Launch:
        (target, a, b, *_), out = product, product.out
        tiling = self.tiling(target.info, a.dtype.itemsize, out.dtype.itemsize)
        rows, columns, depth, stages, blocks_per_sm, cluster, defers = tiling
        panel, store_width = self.panel_columns(out.dtype.itemsize), out.width(out.shape[3])
        maps = {0: _tile_map(a, rows, depth), 1: _tile_map(b, columns, depth, cluster)}
        if store_width == out.width():
            maps[2] = tensor_map(out, panel, WARP_ROWS) if product.is_swapped else tensor_map(out, WARP_ROWS, panel)
        types = a.dtype, b.dtype, _order(a), _order(b), out.dtype, product.is_swapped, store_width
        design = template("Design", *types, self.groups, columns, depth, stages, cluster, blocks_per_sm, defers)
        kernel = instance("matmul_hopper.cu", "matmul_hopper", design)
        most_clusters = max(blocks_per_sm * usable_sms(target.info, cluster) // cluster, 1)
        blocks = cluster * min(product.tiles(cluster * rows, columns), most_clusters)
        shared_bytes = self.shared_bytes(out.dtype.itemsize, stages)
        return product.launcher(kernel, blocks, self.threads, maps=maps, shared_bytes=shared_bytes, cluster=cluster)


class Blackwell(NamedTuple):
    columns: int
    cluster: int

    def tiling(self, product: Product) -> ProductTiling:
        return ProductTiling(128, self.columns, SWIZZLE_BYTES // product.a.dtype.itemsize, 6, 1, self.cluster)

    def bind(self, product: Product) -> Launch:
        (rows, columns, depth, stages, _, cluster, _), (target, a, b, *_) = self.tiling(product), product
        types = a.dtype, b.dtype, _order(a), _order(b), product.out.dtype
        kernel = instance("matmul_blackwell.cu", "matmul_blackwell", *types, columns, stages, cluster)
        maps = {0: _tile_map(a, rows, depth), 1: _tile_map(b, columns // cluster, depth)}
        blocks = cluster * min(product.tiles(cluster * rows, columns), target.info.sm_count // cluster)
        shared_bytes = stages * (rows + columns // cluster) * SWIZZLE_BYTES + BARRIER_BYTES
        return product.launcher(kernel, blocks, 6 * WARP_SIZE, maps=maps, cluster=cluster, shared_bytes=shared_bytes)


class Mma(NamedTuple):
    rows: int
    columns: int
    depth: int
    stages: int
    warps_down: int
    warps_across: int

    def bind(self, product: Product) -> Launch:
        a, b = product.a, product.b
        types = a.dtype, _order(a), _order(b), product.out.dtype, product.is_scaled
        kernel = instance(
            "matmul_mma.cu", "matmul_mma", *types, width_of(a), width_of(b), product.out.width(product.n), *self
        )
        elements = (self.rows + self.columns) * self.depth
        if a.dtype == FLOAT:  # Its tiles are padded.
            elements += sum(4 * side if is_along_k(x) else 8 * self.depth for x, side in zip((a, b), self))
        shared_bytes = max(
            self.stages * elements * a.dtype.itemsize, self.rows * self.columns * product.out.dtype.itemsize
        )
        threads = WARP_SIZE * self.warps_down * self.warps_across
        return product.launcher(kernel, product.tiles(self.rows, self.columns), threads, shared_bytes=shared_bytes)


class Floats(NamedTuple):
    rows: int
    columns: int
    depth: int
    down: int
    across: int

    @property
    def stages(self) -> int:
        return 2

    def bind(self, product: Product) -> Launch:
        a, b = product.a, product.b
        threads = self.rows // self.down * self.columns // self.across
        widths = (min(width_of(x), extent * self.depth // threads) for x, extent in zip((a, b), self))
        kernel = instance("matmul_float.cu", "matmul_float", _order(a), _order(b), *widths, product.n % 4 == 0, *self)
        return product.launcher(kernel, product.tiles(self.rows, self.columns), threads, takes_scales=False)


class Thin(NamedTuple):
    rows: int
    columns: int
    steps: int
    warps: int

    def bind(self, product: Product) -> Launch:
        (rows, columns, steps, warps), (_, a, b, *_) = self, product
        types = a.dtype, b.dtype, _order(a), _order(b), product.out.dtype, product.is_swapped
        widths = (width_of(x) if is_along_k(x) else 1 for x in (a, b))
        kernel = instance("matmul_thin.cu", "matmul_thin", *types, *widths, rows, columns, steps)
        shared_bytes = warps * (rows * columns + 4 * (columns if product.is_swapped else rows)) * FLOAT.itemsize
        return product.launcher(kernel, product.tiles(rows, columns), warps * WARP_SIZE, shared_bytes=shared_bytes)


class Vectors(NamedTuple):
    rows: int
    width: int
    outputs: int
    unroll: int
    along: int
    across: int

    @property
    def columns(self) -> int:
        return self.across * self.outputs

    def bind(self, product: Product) -> Launch:
        b = product.b
        kernel = instance(
            "matmul_vectors.cu", "matmul_vectors", b.dtype, _order(b), product.out.dtype, product.is_swapped, *self
        )
        blocks = product.tiles(self.rows, self.columns)
        return product.launcher(kernel, blocks, self.along * self.across, takes_scales=False)


class Shallow(NamedTuple):
    depth: int
    rows: int
    columns: int
    threads: int = 128

    def tiling(self) -> ProductTiling:
        return ProductTiling(self.rows, self.columns, self.depth, 1, 8)

    def bind(self, product: Product) -> Launch:
        (depth, rows, columns, threads), types = self, (product.a.dtype, product.out.dtype)
        kernel = instance("matmul_shallow.cu", "matmul_shallow", *types, rows, columns, depth, threads)
        return product.launcher(kernel, product.tiles(rows, columns), threads, takes_scales=False)


def plan_for(product: Product, design: Design, shape: tuple[int, ...]) -> Plan:
    """The plan takes A and B as the caller has them, and for fp8 their scales and a factor."""
    target, launch = product.target, design.bind(product)
    new = target.allocator(shape, product.out_type)
    if product.slices > 1:
        launch = _with_slices(product, launch)

    def run(a: Any, b: Any, *scales: Any) -> DeviceBuffer:
        launch(a, b, out := new(), *scales)
        return out

    plan = after_copies(target, product[1:5], run)
    if not product.is_swapped:
        return plan
    if product.is_scaled:
        return lambda a, b, a_scales, b_scales, factor: plan(b, a, b_scales, a_scales, factor)
    return lambda a, b: plan(b, a)


def _with_slices(product: Product, launch: Launch) -> Launch:
    target, slices, size = product.target, product.slices, product.batches * product.m * product.n
    new_parts, width = target.allocator((slices, size), FLOAT), math.gcd(size, 4)
    lanes = min(power_of_two(ceil_div(slices, 8)), WARP_SIZE)
    kernel = instance("add_slices.cu", "add_slices", product.out_type, width, lanes)
    add = target.launcher(kernel, ceil_div(size // width * lanes, ADD_THREADS), ADD_THREADS, size, slices)

    def multiply(a: Any, b: Any, out: DeviceBuffer, *scales: Any) -> None:
        launch(a, b, parts := new_parts(), *scales)
        add(parts, out)

    return multiply
