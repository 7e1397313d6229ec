"""One GPU's limits."""

import dataclasses
from typing import NamedTuple, TextIO

from nbgpu.errors import ArgumentError, require_count
from nbgpu.info.table import AMD_ARCHITECTURES, OTHER_NAMES, ROWS, GpuRow
from nbgpu.sizes import ceil_div, round_up


class Flops(NamedTuple):
    """Peak TFLOP/s. From `tf32` on they are for dense matrices on tensor cores, and None where the GPU lacks one."""

    fp64: float
    fp32: float
    tf32: float | None
    fp16: float
    bf16: float | None
    fp8: float | None


class Residency(NamedTuple):
    """How many blocks one SM holds at once, and which resources keep it from holding more."""

    blocks: int
    limited_by: tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Info:
    """A GPU's facts. `Info.from_name("H100")` needs no GPU.

    `==` compares models. `<` and the like compare `compute`, within a vendor.
    """

    name: str
    compute: tuple[int, int]
    sm_count: int
    threads_per_sm: int
    max_blocks_per_multiprocessor: int
    shared_memory_per_multiprocessor: int
    reserved_shared_bytes: int
    memory_bytes: int
    l2_bytes: int
    peak_bandwidth: float  # In GB/s.
    vendor: str = "NVIDIA"
    warp_size: int = 32
    max_thread_block_size: int = 1024
    max_block_dim: tuple[int, int, int] = (1024, 1024, 64)
    max_grid_dim: tuple[int, int, int] = (2**31 - 1, 65535, 65535)
    max_registers_per_thread: int = 255
    max_registers_per_block: int = 65536
    register_file_size: int = 65536
    register_allocation_unit_size: int = 256
    allocation_granularity: str = "warp"
    warp_allocation_granularity: int = 4  # The parts of the register file. A warp's registers all lie in one.

    @staticmethod
    def from_name(name: str) -> "Info":
        """Looks up a model, such as "H100", or an architecture, such as "sm_80"."""
        for row in ROWS:
            info = _from_row(row)
            targets = (info.arch_name + suffix for suffix in ("", "a", "f"))
            if _plain(name) in map(_plain, (row.name, row.driver_name, *OTHER_NAMES.get(row.name, ()), *targets)):
                return info
        known = ", ".join(f"{info.name} ({info.arch_name})" for info in Info.known())
        raise ArgumentError(f"no GPU is known as {name!r}\n  Choose from {known}.")

    @staticmethod
    def from_target(target: str) -> "Info":
        """Looks up the first model of an architecture, given as `target()` gives it, or with no suffix."""
        for info in Info.known():
            if str(target).lower().replace("compute_", "sm_") in (info.arch_name, info.target(), f"{info.arch_name}f"):
                return info
        known = ", ".join(dict.fromkeys(info.target() for info in Info.known()))
        raise ArgumentError(f"no GPU is known to have the target {target!r}\n  Choose from {known}.")

    @staticmethod
    def known() -> list["Info"]:
        """Returns every GPU that `from_name` knows."""
        return [_from_row(row) for row in ROWS]

    @property
    def model(self) -> str:
        """The name that `from_name` knows this GPU by, or else the driver's."""
        return row.name if (row := self._row) else self.name

    @property
    def flops(self) -> Flops | None:
        """The driver does not report these, so a GPU that is not in the table has None."""
        if not (row := self._row):
            return None
        return Flops(
            fp64=row.fp32 / row.fp32_per_fp64,
            fp32=row.fp32,
            tf32=row.fp16 / 2 if row.compute >= (8, 0) else None,
            fp16=row.fp16,
            bf16=row.fp16 if row.compute >= (8, 0) else None,
            fp8=row.fp16 * 2 if row.compute >= (8, 9) else None,
        )

    @property
    def api(self) -> str:
        return "hip" if self.vendor == "AMD" else "cuda"

    @property
    def arch_name(self) -> str:
        return AMD_ARCHITECTURES[self.compute] if self.vendor == "AMD" else f"sm_{self.compute[0]}{self.compute[1]}"

    def target(self) -> str:
        """Returns what to compile for, to use all that this GPU can do, such as "sm_90a"."""
        return nvidia_target(self.compute) if self.vendor == "NVIDIA" else self.arch_name

    @property
    def compile_options(self) -> str:
        """NVRTC's option for this GPU. An AMD GPU has none."""
        return "" if self.vendor == "AMD" else f"--gpu-architecture={self.target()}"

    def write_to(self, writer: TextIO) -> None:
        """Writes each fact on a line of its own, as `name: value`."""
        names = [item.name for item in dataclasses.fields(self)]
        for name in [*names, "api", "arch_name", "compile_options", "max_cluster_size", "flops"]:
            writer.write(f"{name}: {getattr(self, name)}\n")

    @property
    def version(self) -> str:
        return self.arch_name

    @property
    def threads_per_warp(self) -> int:
        return self.warp_size

    @property
    def threads_per_multiprocessor(self) -> int:
        return self.threads_per_sm

    @property
    def thread_blocks_per_multiprocessor(self) -> int:
        return self.max_blocks_per_multiprocessor

    @property
    def warps_per_multiprocessor(self) -> int:
        return self.threads_per_sm // self.warp_size

    @property
    def shared_memory_allocation_unit_size(self) -> int:
        return 512 if self.vendor == "AMD" else 256 if self.compute < (8, 0) else 128

    @property
    def max_cluster_size(self) -> int:
        """Above 8 is not portable."""
        return 1 if self.vendor == "AMD" or self.compute < (9, 0) else 16 if self.compute < (11, 0) else 8

    @property
    def max_shared_bytes_per_block(self) -> int:
        return self.shared_memory_per_multiprocessor - self.reserved_shared_bytes

    def residency(
        self, *, threads_per_block: int, registers_per_thread: int, shared_mem_bytes: int = 0, barriers: int = 0
    ) -> Residency:
        """Returns how many such blocks one SM holds, and what limits them. `barriers` is the highest id, plus one."""
        require_count("threads_per_block", threads_per_block, least=1)
        require_count("registers_per_thread", registers_per_thread)
        require_count("shared_mem_bytes", shared_mem_bytes)
        require_count("barriers", barriers)
        if threads_per_block > self.max_thread_block_size:
            return Residency(0, ("threads",))
        warps = self._warps(threads_per_block)
        limits = {"blocks": self.max_blocks_per_multiprocessor, "warps": self.warps_per_multiprocessor // warps}
        if registers_per_thread:
            limits["registers"] = self.warps_that_fit(registers_per_thread) // warps
        if shared_bytes := int(shared_mem_bytes) + self.reserved_shared_bytes:
            per_block = round_up(shared_bytes, self.shared_memory_allocation_unit_size)
            limits["shared memory"] = self.shared_memory_per_multiprocessor // per_block
        if barriers and self.vendor == "NVIDIA" and self.compute >= (9, 0):
            per_block_slot = 2 if self.compute <= (10, 0) else 1
            limits["barriers"] = per_block_slot * self.max_blocks_per_multiprocessor // int(barriers)
        blocks = min(limits.values())
        return Residency(blocks, tuple(name for name, limit in limits.items() if limit == blocks))

    def occupancy(
        self, *, threads_per_block: int, registers_per_thread: int, shared_mem_bytes: int = 0, barriers: int = 0
    ) -> float:
        """Returns the fraction of an SM's warps that such blocks keep in use."""
        blocks, _ = self.residency(
            threads_per_block=threads_per_block,
            registers_per_thread=registers_per_thread,
            shared_mem_bytes=shared_mem_bytes,
            barriers=barriers,
        )
        return blocks * self._warps(threads_per_block) / self.warps_per_multiprocessor

    def warps_that_fit(self, registers_per_thread: int) -> int:
        """Returns how many warps one SM has registers for."""
        if registers_per_thread > self.max_registers_per_thread:
            return 0
        per_warp = round_up(self.warp_size * int(registers_per_thread), self.register_allocation_unit_size)
        parts = self.warp_allocation_granularity
        return parts * (self.register_file_size // parts // per_warp)

    def __eq__(self, other: object) -> bool:
        return self.model == other.model if isinstance(other, Info) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.model)

    def __lt__(self, other: "Info") -> bool:
        return self.compute < other.compute if self._is_ordered_with(other) else NotImplemented

    def __le__(self, other: "Info") -> bool:
        return self.compute <= other.compute if self._is_ordered_with(other) else NotImplemented

    def _is_ordered_with(self, other: object) -> bool:
        if isinstance(other, Info) and other.vendor != self.vendor:
            raise ArgumentError(f"the {self.name} and the {other.name} have no order, since their vendors differ")
        return isinstance(other, Info)

    @property
    def _row(self) -> GpuRow | None:
        # With fewer SMs under the same name, it is a slice of that GPU, and has neither its speed nor its memory.
        rows = (row for row in ROWS if self.name in (row.name, row.driver_name) and self.sm_count == row.sm_count)
        return next(rows, None)

    def _warps(self, threads: int) -> int:
        return ceil_div(int(threads), self.warp_size)


def _from_row(row: GpuRow) -> Info:
    info = Info(
        name=row.name,
        vendor=row.vendor,
        compute=row.compute,
        sm_count=row.sm_count,
        threads_per_sm=row.threads_per_sm,
        max_blocks_per_multiprocessor=row.blocks_per_sm,
        shared_memory_per_multiprocessor=row.shared_kib_per_sm << 10,
        reserved_shared_bytes=1024 if row.compute >= (8, 0) else 0,
        memory_bytes=row.memory_gib << 30,
        l2_bytes=int(row.l2_mib * 2**20),
        peak_bandwidth=row.peak_bandwidth,
    )
    if row.vendor == "NVIDIA":
        return info
    return dataclasses.replace(
        info,
        warp_size=64,
        reserved_shared_bytes=0,
        max_block_dim=(1024, 1024, 1024),
        max_registers_per_thread=512,
        max_registers_per_block=131072,
        register_file_size=131072,
        register_allocation_unit_size=512,
    )


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, str(name).lower())).removeprefix("nvidia").removeprefix("amd")


def nvidia_target(compute: tuple[int, int]) -> str:
    return "sm_{}{}".format(*compute) + "a" * (compute >= (9, 0))
