"""Shares out a product whose A is only a few rows. It takes as long as reading B, so many loads go at once."""

from nbgpu.kernels.plans import power_of_two
from nbgpu.kernels.product_designs import Product, Vectors, is_along_k, width_of
from nbgpu.sizes import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP_SIZE, ceil_div

MOST_VECTORS, MOST_SUMS, MOST_LOADS = 8, 32, 16  # Rows of A in a block; and sums, and loads at once, in a thread.
THREADS, FULL_SM_THREADS = 256, 1024
NEARLY_ALL = 0.9  # The share of the SMs that fills a GPU.
FEW_STEPS, MANY_STEPS = 4, 32


def choose_vectors(product: Product) -> tuple[Product, Vectors]:
    a, b, sm_count = product.a, product.b, product.target.info.sm_count
    rows = min(power_of_two(product.m), MOST_VECTORS)
    if is_along_k(b):
        design = _along_k(product, rows, min(width_of(b), width_of(a) if is_along_k(a) else 1))
    else:
        design = _along_n(product, rows, min(width_of(b), MOST_SUMS // rows))
    blocks = product.tiles(rows, design.columns)
    steps = product.k // (design.along * design.unroll * (design.width if is_along_k(b) else 1))
    # A second launch pays soon where some SMs would be idle, and late where they would only have few threads.
    if steps <= (MANY_STEPS if blocks >= NEARLY_ALL * sm_count else FEW_STEPS):
        return product, design
    held_bytes = design.unroll * design.outputs * b.dtype.itemsize * (design.width if is_along_k(b) else 1)
    sm_threads = FULL_SM_THREADS // (2 if held_bytes >= MOST_LOADS * VECTOR_BYTES else 1)  # As its registers allow.
    slices = min(sm_count * sm_threads // (design.along * design.across * blocks), steps // 2)
    return product._replace(slices=max(slices, 1)), design


def _along_k(product: Product, rows: int, width: int) -> Vectors:
    """Neighbouring lanes share a row of B. As few do as coalesce and fill the GPU: each sum costs shuffles."""
    pieces, piece_bytes = ceil_div(product.k, width), width * product.b.dtype.itemsize
    loads = MOST_LOADS // 2 if piece_bytes == VECTOR_BYTES else MOST_LOADS
    # A thread takes several rows of B, so that each element of A serves them all. One long vector has less need to.
    outputs = loads // 4 if rows == 1 and pieces >= 2 * WARP_SIZE else loads // 2
    outputs = min(outputs, 8 if width == 1 or rows <= 2 else 4, power_of_two(product.n))
    affordable = power_of_two(pieces // (2 * rows) + 1) // 2
    coalescing = min(max(affordable, SECTOR_BYTES // piece_bytes), LINE_BYTES // piece_bytes, WARP_SIZE)
    filling = _sharers(product, rows, outputs, FULL_SM_THREADS // 2)
    along = min(max(coalescing, filling), THREADS, power_of_two(ceil_div(pieces, 2)))
    unroll = min(loads // outputs, MOST_LOADS // rows, power_of_two(ceil_div(pieces, along)))
    across = max(min(THREADS // 2 // along, power_of_two(ceil_div(product.n, outputs))), WARP_SIZE // along, 1)
    return Vectors(rows, width, outputs, unroll, along, across)


def _along_n(product: Product, rows: int, width: int) -> Vectors:
    """Neighbouring lanes take neighbouring columns of B. Only as many threads share K as fill the GPU."""
    k, sm_count, piece_bytes = product.k, product.target.info.sm_count, width * product.b.dtype.itemsize
    pieces = power_of_two(ceil_div(product.n, width))
    # Where pieces are narrow, a thread takes several side by side, so that each element of A serves more of B.
    count = min(VECTOR_BYTES // piece_bytes, MOST_SUMS // rows // width, 4, ceil_div(pieces, WARP_SIZE))
    while count > 1 and product.tiles(rows, count * width * WARP_SIZE) < sm_count:
        count //= 2
    outputs = count * width
    unroll = min(MOST_LOADS, 2 * MOST_LOADS // max(count, rows), power_of_two(ceil_div(k, 2)))
    filling = _sharers(product, rows, outputs, 2 * FULL_SM_THREADS)
    along = min(filling, power_of_two(ceil_div(k, unroll)), THREADS // min(pieces, WARP_SIZE))
    across = max(min(THREADS // along, pieces // count), WARP_SIZE // along, 1)
    while across * count * piece_bytes > 2 * SECTOR_BYTES and along * unroll < k:
        if product.tiles(rows, across * outputs) >= NEARLY_ALL * sm_count:
            break
        across, along = across // 2, along * 2  # Narrower blocks are more blocks.
    return Vectors(rows, width, outputs, unroll, along, across)


def _sharers(product: Product, rows: int, outputs: int, threads_per_sm: int) -> int:
    """Returns how many threads must share the K of each `outputs` columns, for every SM to have so many."""
    return power_of_two(ceil_div(product.target.info.sm_count * threads_per_sm, product.tiles(rows, outputs)))
