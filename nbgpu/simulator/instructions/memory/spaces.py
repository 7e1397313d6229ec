"""Moves addresses between spaces, and between the blocks of a cluster."""

from nbgpu.native import S64, U32, U64, Integer, minimum, select
from nbgpu.simulator import addresses
from nbgpu.simulator.codegen.emitter import Emitter
from nbgpu.simulator.codegen.table import Operation, emitted, operation
from nbgpu.simulator.instructions.scalar.move import copy
from nbgpu.simulator.memory.bulk import describe_address
from nbgpu.simulator.state.access import Space


@emitted(r"cvta(?:\.to)?\.(?:global|const|local|param(?:::entry)?)\.u64")
def keep_address(emitter: Emitter) -> None:
    copy(emitter, "u64")


@operation(r"cvta(\.to)?\.shared(?:::cta|::cluster)?\.u64")
def convert_shared_address(from_generic: str) -> Operation:
    return Operation(_to_shared if from_generic else lambda address: address + addresses.SHARED_BASE, ["u64"], ["u64"])


def _to_shared(address: U64) -> U64:
    """Cut to 32 bits, a pointer to other memory would pass for a good shared address."""
    is_elsewhere = S64(address) >> addresses.WINDOW_BITS > addresses.SHARED
    return select(is_elsewhere, (address & 0xFFFF) + addresses.NOT_SHARED, address - addresses.SHARED_BASE)


@emitted(r"isspacep\.(global|const|local|param|shared)(?:::entry|::cta|::cluster)?")
def is_in_space(emitter: Emitter, space: str) -> None:
    address, launch = emitter.read(emitter.operands[1], "u64"), emitter.launch
    if space == "shared":
        emitter.write(emitter.operands[0], "pred", addresses.is_shared(address))
        return
    is_near_an_array = describe_address(launch, emitter.thread.number, address) != 0
    emitter.write(emitter.operands[0], "pred", is_near_an_array & (launch.access.space == Space[space.upper()]))


@operation(r"mapa(?:\.shared::cluster)?\.(u32|u64)")
def map_address(kind: str) -> Operation:
    def compute(address: Integer, rank: U32) -> Integer:
        # A rank that is too large must stay bad, and the two highest fields have meanings of their own.
        return addresses.in_block(address, minimum(rank, addresses.EVEN_FIELD - 2))

    return Operation(compute, [kind], [kind, "u32"])


@emitted(r"getctarank(?:\.shared::cluster)?\.(?:u32|u64)")
def rank_of_address(emitter: Emitter) -> None:
    address = emitter.read(emitter.operands[1], "u32")
    emitter.write(emitter.operands[0], "u32", addresses.rank_named(address, emitter.thread.block.rank, select))
