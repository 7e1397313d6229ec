"""Loads and stores of many lanes.

A stride that is not a guess comes from the lane's number, and indexes a row with an element for every lane. Such
rows are read and written whole, which lets the processor forward a store to the next load. Anywhere else, no inactive
lane's address is touched.
"""

from nbgpu.native import U64, Bool, when
from nbgpu.native.control import jump, jump_if
from nbgpu.native.module import compute, current_body, emit, new_label, place
from nbgpu.simulator.vectorizer import values
from nbgpu.simulator.vectorizer.hints import LanePattern
from nbgpu.simulator.vectorizer.values import LANES, MASK, LaneValue, call_intrinsic, constant, wide
from nbgpu.sizes import CACHE_LINE_BYTES

WIDEST_DENSE_STRIDE = 32  # In bytes. Up to this, one long vector covers all the lanes' elements.
PREFETCHED_AHEAD = 16  # In vectors.
NEAR_BYTES = 256 << 10  # Addresses this close to the first lane's are not worth a prefetch.


def size_of(kind: str) -> int:
    return {"float": 4, "double": 8}.get(kind) or int(kind[1:]) // 8


def _is_dense(address: LaneValue, kind: str) -> bool:
    """Says whether each lane has an element of its own in one long vector, if any guess is right."""
    return 0 < address.stride <= WIDEST_DENSE_STRIDE and address.stride % size_of(kind) == 0


def pointer_to(kind: str, address: str) -> str:
    return compute(f"inttoptr i64 {address} to {kind}*")


def load(address: LaneValue, kind: str, mask: str) -> str:
    if not _is_dense(address, kind):
        return _gather(address.vector, kind, mask)
    if not (guess := address.guess) or guess.worst is LanePattern.STRIDED:
        return _load_dense(address, kind, mask)
    first = LaneValue(address.at(guess.first_lane).text)
    result, dense, end = new_vector_variable(kind), new_label(), new_label()

    def finish(vector: str) -> None:
        emit(f"store {wide(kind)} {vector}, {wide(kind)}* {result}")
        jump(end)

    if guess.is_same.constant is None:
        jump_if(guess.is_right, dense)
    if guess.worst is LanePattern.SCATTERED:
        with when(~guess.is_same):
            finish(_gather(address.vector, kind, mask, first))
    finish(LaneValue(compute(f"load {kind}, {kind}* {pointer_to(kind, first.scalar)}, align 1")).widened(kind))
    place(dense)
    finish(_load_dense(address, kind, mask))
    place(end)
    return compute(f"load {wide(kind)}, {wide(kind)}* {result}")


def _load_dense(address: LaneValue, kind: str, mask: str) -> str:
    gap = _gap(address, kind)
    if _is_row(address, kind):
        return compute(f"load {wide(kind)}, {wide(kind)}* {pointer_to(wide(kind), address.scalar)}, align 1")
    name, long, pointer, long_mask = _masked("load", address, kind, mask)
    loaded = call_intrinsic(long, name, pointer, ("i32", 1), long_mask, (long, "zeroinitializer"))
    return _shuffle(long, loaded, list(range(0, LANES * gap, gap))) if gap > 1 else loaded


def load_strided(address: LaneValue, kind: str, mask: str) -> str:
    """Any guess must be right, as for `store_strided`."""
    return _load_dense(address, kind, mask) if _is_dense(address, kind) else _gather(address.vector, kind, mask)


def store_strided(address: LaneValue, kind: str, mask: str, vector: str) -> None:
    if not _is_dense(address, kind):
        name, pointers = _scattered("scatter", address.vector, kind)
        call_intrinsic("void", name, (wide(kind), vector), pointers, ("i32", 1), (MASK, mask))
        return
    if _is_row(address, kind):
        row = f"{wide(kind)}* {pointer_to(wide(kind), address.scalar)}"
        old = compute(f"load volatile {wide(kind)}, {row}, align 1")  # Or LLVM would make it a masked store again.
        emit(f"store {wide(kind)} {values.blend(mask, kind, vector, old)}, {row}, align 1")
        return
    name, long, pointer, long_mask = _masked("store", address, kind, mask)
    call_intrinsic("void", name, (long, _spread(kind, vector, _gap(address, kind))), pointer, ("i32", 1), long_mask)


def new_vector_variable(kind: str) -> str:
    body = current_body()
    body.allocas.append(f"{(name := body.fresh('%a'))} = alloca {wide(kind)}")
    return name


def prefetch(address: LaneValue) -> None:
    span = LANES * address.stride
    for line in range(0, span, CACHE_LINE_BYTES) if address.stride <= WIDEST_DENSE_STRIDE else ():
        _prefetch_line((U64.named(address.scalar) + (PREFETCHED_AHEAD * span + line)).text)


def prefetch_if_scattered(addresses: str, mask: str) -> Bool:
    """Says whether they lie so far apart that they are unlikely to be in the processor's cache."""
    first, vectors = U64.named(values.first_active(mask, addresses).scalar), wide("i64")
    distances = compute(f"sub {vectors} {addresses}, {LaneValue((first - NEAR_BYTES).text).widened('i64')}")
    are_far = compute(f"icmp ugt {vectors} {distances}, {LaneValue(str(2 * NEAR_BYTES)).widened('i64')}")
    with when(is_scattered := values.bits_of(values.where(mask, are_far)) != 0):
        safe = values.blend(mask, "i64", addresses, "zeroinitializer")
        for lane in range(LANES):
            _prefetch_line(compute(f"extractelement {vectors} {safe}, i32 {lane}"))
    return is_scattered


def _prefetch_line(address: str) -> None:
    call_intrinsic(
        "void", "@llvm.prefetch.p0i8", ("i8*", pointer_to("i8", address)), ("i32", 0), ("i32", 3), ("i32", 1)
    )


def _gap(address: LaneValue, kind: str) -> int:
    """Returns the stride in elements."""
    return address.stride // size_of(kind)


def _is_row(address: LaneValue, kind: str) -> bool:
    return not address.guess and address.stride == size_of(kind)


def _masked(verb: str, address: LaneValue, kind: str, mask: str) -> tuple[str, str, tuple[str, str], tuple[str, str]]:
    """Returns the intrinsic's name, the long vector's type, and the pointer and the mask with their types."""
    gap = _gap(address, kind)
    long, suffix = wide(kind, LANES * gap), _suffix(kind, LANES * gap)
    pointer = f"{long}*", pointer_to(long, address.scalar)
    return (
        f"@llvm.masked.{verb}.{suffix}.p0{suffix}",
        long,
        pointer,
        (wide("i1", LANES * gap), _spread("i1", mask, gap)),
    )


def _gather(addresses: str, kind: str, mask: str, first: LaneValue | None = None) -> str:
    """Inactive lanes repeat an active one's address, so that a processor with no gather needs no branches."""
    first = first or values.first_active(mask, addresses)
    safe = values.blend(mask, "i64", addresses, first.widened("i64"))
    name, pointers = _scattered("gather", safe, kind)
    every_lane = MASK, constant("i1", [1] * LANES)
    return call_intrinsic(wide(kind), name, pointers, ("i32", 1), every_lane, (wide(kind), "undef"))


def _scattered(verb: str, addresses: str, kind: str) -> tuple[str, tuple[str, str]]:
    """Returns the intrinsic's name, and the pointers with their type."""
    pointers = wide(f"{kind}*"), compute(f"inttoptr {wide('i64')} {addresses} to {wide(f'{kind}*')}")
    return f"@llvm.masked.{verb}.{_suffix(kind, LANES)}.v{LANES}p0{_suffix(kind)}", pointers


def _spread(kind: str, vector: str, gap: int) -> str:
    """Puts each item `gap` places from the last, with zeros between."""
    places = [LANES if index % gap else index // gap for index in range(LANES * gap)]
    return _shuffle(wide(kind), vector, places) if gap > 1 else vector


def _shuffle(vectors: str, vector: str, places: list[int]) -> str:
    chosen = f"{wide('i32', len(places))} {constant('i32', places)}"
    return compute(f"shufflevector {vectors} {vector}, {vectors} zeroinitializer, {chosen}")


def _suffix(kind: str, length: int = 0) -> str:
    return f"v{length}" * bool(length) + {"float": "f32", "double": "f64"}.get(kind, kind)
