"""The GPUs that we know by name. The first row of an architecture stands for it."""

from typing import NamedTuple


class GpuRow(NamedTuple):
    name: str
    compute: tuple[int, int]
    sm_count: int
    threads_per_sm: int
    blocks_per_sm: int
    shared_kib_per_sm: int
    memory_gib: int
    l2_mib: float
    peak_bandwidth: float
    fp32: float
    fp16: float
    fp32_per_fp64: int
    driver_name: str
    vendor: str = "NVIDIA"


ROWS = (
    GpuRow("T4", (7, 5), 40, 1024, 16, 64, 16, 4, 320, 8.1, 65, 32, "Tesla T4"),
    GpuRow("A100", (8, 0), 108, 2048, 32, 164, 80, 40, 2039, 19.5, 312, 2, "NVIDIA A100-SXM4-80GB"),
    GpuRow("A10", (8, 6), 72, 1536, 16, 100, 24, 6, 600, 31.2, 125, 64, "NVIDIA A10"),
    GpuRow("Orin", (8, 7), 16, 1536, 16, 164, 64, 4, 205, 5.3, 43, 64, "Orin"),
    GpuRow("L4", (8, 9), 58, 1536, 24, 100, 24, 48, 300, 30.3, 121, 64, "NVIDIA L4"),
    GpuRow("RTX 4090", (8, 9), 128, 1536, 24, 100, 24, 72, 1008, 82.6, 165, 64, "NVIDIA GeForce RTX 4090"),
    GpuRow("H100", (9, 0), 132, 2048, 32, 228, 80, 50, 3352, 67, 989, 2, "NVIDIA H100 80GB HBM3"),
    GpuRow("H200", (9, 0), 132, 2048, 32, 228, 141, 60, 4800, 67, 989, 2, "NVIDIA H200"),
    GpuRow("B200", (10, 0), 148, 2048, 32, 228, 180, 126.5, 7672, 75, 2250, 2, "NVIDIA B200"),
    GpuRow("B300", (10, 3), 148, 2048, 32, 228, 270, 126.5, 7672, 75, 2250, 64, "NVIDIA B300 SXM6 AC"),
    GpuRow("Thor", (11, 0), 20, 1536, 24, 228, 128, 32, 273, 8.1, 258, 64, "NVIDIA Thor"),
    GpuRow("RTX 5090", (12, 0), 170, 1536, 24, 100, 32, 96, 1792, 104.8, 209.5, 64, "NVIDIA GeForce RTX 5090"),
    GpuRow("GB10", (12, 1), 48, 1536, 24, 100, 128, 24, 273, 31, 125, 64, "NVIDIA GB10"),
    GpuRow("MI300X", (9, 4), 304, 2048, 32, 64, 192, 32, 5300, 163.4, 1307, 2, "AMD Instinct MI300X", "AMD"),
)
# Other names for a row. The A100 and the H100 also come as PCIe cards, which have other figures.
OTHER_NAMES = {
    **{name: (f"{name} SXM",) for name in ("A100", "H100", "H200")},
    **{name: (f"Jetson AGX {name}",) for name in ("Orin", "Thor")},
    "GB10": ("DGX Spark",),
}
AMD_ARCHITECTURES = {(9, 4): "gfx942"}
