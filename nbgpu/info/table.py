"""The GPUs that we know by name. The first row of an architecture stands for it."""

from typing import NamedTuple


class Row(NamedTuple):
    name: str
    compute: tuple[int, int]
    sm_count: int
    threads_per_sm: int
    blocks_per_sm: int
    shared_kib_per_sm: int
    memory_gib: int


ROWS = (
    Row("T4", (7, 5), 40, 1024, 16, 64, 16),
    Row("A100", (8, 0), 108, 2048, 32, 164, 80),
    Row("A10", (8, 6), 72, 1536, 16, 100, 24),
    Row("L4", (8, 9), 58, 1536, 24, 100, 24),
    Row("RTX 4090", (8, 9), 128, 1536, 24, 100, 24),
    Row("H100", (9, 0), 132, 2048, 32, 228, 80),
    Row("H200", (9, 0), 132, 2048, 32, 228, 141),
    Row("B200", (10, 0), 148, 2048, 32, 228, 180),
    Row("RTX 5090", (12, 0), 170, 1536, 24, 100, 32),
)
