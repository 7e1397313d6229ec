import pytest

import nbgpu
from nbgpu import Info

# Blocks per SM on sm_75, sm_80, sm_86, sm_89 and sm_90, by NVIDIA's occupancy calculator.
RESIDENCY = {
    (256, 32, 0): (4, 8, 6, 6, 8),
    (32, 32, 0): (16, 32, 16, 24, 32),
    (256, 65, 0): (3, 3, 3, 3, 3),
    (128, 32, 49152): (1, 3, 2, 2, 4),
    (64, 48, 0): (16, 20, 16, 20, 20),
    (32, 32, 8192): (8, 18, 11, 11, 25),
    (1024, 65, 0): (0, 0, 0, 0, 0),
}


@pytest.mark.parametrize(("block", "expected"), RESIDENCY.items())
def test_residency(block, expected):
    request = dict(zip(("threads_per_block", "registers_per_thread", "shared_mem_bytes"), block))
    assert tuple(Info.from_name(f"sm_{n}").residency(**request).blocks for n in (75, 80, 86, 89, 90)) == expected


def test_names_are_read_as_people_write_them():
    assert Info.from_name("rtx4090") == Info.from_name("NVIDIA RTX 4090")
    assert Info.from_name("sm_90a").name == "H100"
    with pytest.raises(nbgpu.ArgumentError, match=r"Choose from T4 \(sm_75\)"):
        Info.from_name("H1000")
