"""One GPU's limits."""

from dataclasses import dataclass
from typing import NamedTuple

from nbgpu.errors import ArgumentError
from nbgpu.info.table import ROWS, Row

REGISTER_FILE_PARTS = 4  # A warp's registers all lie in one part.


class Residency(NamedTuple):
    """How many blocks one SM holds at once, and which resources keep it from holding more."""

    blocks: int
    limited_by: tuple[str, ...]


@dataclass(frozen=True)
class Info:
    """A GPU's facts. `Info.from_name("H100")` needs no GPU."""

    name: str
    compute: tuple[int, int]
    sm_count: int
    threads_per_sm: int
    max_blocks_per_multiprocessor: int
    shared_memory_per_multiprocessor: int
    reserved_shared_bytes: int
    memory_bytes: int
    warp_size: int = 32
    max_thread_block_size: int = 1024
    max_block_dim: tuple[int, int, int] = (1024, 1024, 64)
    max_grid_dim: tuple[int, int, int] = (2**31 - 1, 65535, 65535)
    register_file_size: int = 65536
    register_allocation_unit_size: int = 256

    @staticmethod
    def from_name(name: str) -> "Info":
        """Looks up a model, such as "H100", or an architecture, such as "sm_80"."""
        for info in map(_from_row, ROWS):
            if _plain(name) in map(_plain, (info.name, info.arch_name, info.arch_name + "a")):
                return info
        known = ", ".join(f"{info.name} ({info.arch_name})" for info in map(_from_row, ROWS))
        raise ArgumentError(f"no GPU is known as {name!r}\n  Choose from {known}.")

    @property
    def arch_name(self) -> str:
        return f"sm_{self.compute[0]}{self.compute[1]}"

    @property
    def warps_per_multiprocessor(self) -> int:
        return self.threads_per_sm // self.warp_size

    @property
    def shared_memory_allocation_unit_size(self) -> int:
        return 256 if self.compute < (8, 0) else 128

    @property
    def max_cluster_size(self) -> int:
        """Above 8 is not portable."""
        return 1 if self.compute < (9, 0) else 16 if self.compute < (11, 0) else 8

    @property
    def max_shared_bytes_per_block(self) -> int:
        return self.shared_memory_per_multiprocessor - self.reserved_shared_bytes

    def residency(self, *, threads_per_block: int, registers_per_thread: int, shared_mem_bytes: int = 0) -> Residency:
        """Returns how many such blocks one SM holds, and what limits them."""
        if threads_per_block < 1 or registers_per_thread < 0 or shared_mem_bytes < 0:
            raise ArgumentError("a block needs at least one thread, and no negative registers or shared memory")
        if threads_per_block > self.max_thread_block_size:
            return Residency(0, ("threads",))
        warps = self._warps(threads_per_block)
        limits = {"blocks": self.max_blocks_per_multiprocessor, "warps": self.warps_per_multiprocessor // warps}
        if registers_per_thread:
            limits["registers"] = self.warps_that_fit(registers_per_thread) // warps
        if shared_bytes := shared_mem_bytes + self.reserved_shared_bytes:
            per_block = _round_up(shared_bytes, self.shared_memory_allocation_unit_size)
            limits["shared memory"] = self.shared_memory_per_multiprocessor // per_block
        blocks = min(limits.values())
        return Residency(blocks, tuple(name for name, limit in limits.items() if limit == blocks))

    def occupancy(self, *, threads_per_block: int, registers_per_thread: int, shared_mem_bytes: int = 0) -> float:
        """Returns the fraction of an SM's warps that such blocks keep in use."""
        blocks, _ = self.residency(
            threads_per_block=threads_per_block,
            registers_per_thread=registers_per_thread,
            shared_mem_bytes=shared_mem_bytes,
        )
        return blocks * self._warps(threads_per_block) / self.warps_per_multiprocessor

    def warps_that_fit(self, registers_per_thread: int) -> int:
        """Returns how many warps one SM has registers for."""
        per_warp = _round_up(self.warp_size * registers_per_thread, self.register_allocation_unit_size)
        return REGISTER_FILE_PARTS * (self.register_file_size // REGISTER_FILE_PARTS // per_warp)

    def _warps(self, threads: int) -> int:
        return -(-threads // self.warp_size)


def _from_row(row: Row) -> Info:
    return Info(
        name=row.name,
        compute=row.compute,
        sm_count=row.sm_count,
        threads_per_sm=row.threads_per_sm,
        max_blocks_per_multiprocessor=row.blocks_per_sm,
        shared_memory_per_multiprocessor=row.shared_kib_per_sm << 10,
        reserved_shared_bytes=1024 if row.compute >= (8, 0) else 0,
        memory_bytes=row.memory_gib << 30,
    )


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, str(name).lower())).removeprefix("nvidia")


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
