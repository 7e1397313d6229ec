"""The documentation site shows CUDA cells as CUDA."""

import pytest

pytest.importorskip("sphinx")

from docutils import nodes

from website.cells import dress_cells


@pytest.mark.parametrize("magic", ["%%gpu_kernel", "%%gpu_program"])
def test_a_cuda_cell_has_the_line_numbers_that_reports_refer_to(magic):
    source = nodes.literal_block(text=f"{magic}\nint x;")
    page = nodes.section("", nodes.container("", source, exec_count=1))
    dress_cells(None, page)
    assert (source["language"], source["linenos"]) == ("cuda", True)
