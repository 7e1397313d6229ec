import pytest

import nbgpu


@pytest.fixture
def assert_refused():
    """After `head`, an empty kernel compiles for the target, and one with the statement fails in these words."""

    def check(target, head, statement, words):
        nbgpu.set_device(f"sim:{target}")
        source = head + "\n__global__ void misuse(int* p) { STATEMENT; }"
        nbgpu.compile(source.replace("STATEMENT", ""))
        with pytest.raises(nbgpu.CompileError, match=words):
            nbgpu.compile(source.replace("STATEMENT", statement))

    return check
