"""nbval passes some broken notebooks. These tests close those gaps."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

MANUAL = Path(__file__).parent.parent / "manual"
CHAPTERS = sorted([*MANUAL.glob("*.ipynb"), *MANUAL.glob("reference/*.ipynb")])


@pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda path: path.stem)
def test_every_cell_was_run_and_is_compared(chapter):
    cells = [cell for cell in json.loads(chapter.read_bytes())["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    for cell in cells:
        raises = any(output["output_type"] == "error" for output in cell["outputs"])
        assert cell["metadata"].get("tags", []) == ["raises-exception"] * raises
        assert "NBVAL" not in "".join(cell["source"]).upper()


def test_a_wrong_number_a_wrong_printf_and_a_missing_error_each_fail(tmp_path):
    text = CHAPTERS[0].read_text(encoding="utf-8")
    for old, new in [
        ("[10. 11. 12. 13. 14. 15.", "[10. 11. 12. 13. 14. 51."),
        ("thread 2 of", "thread 7 of"),
        ('+ secnod[index];\\n",\n    "}', '+ second[index];\\n",\n    "}'),
    ]:
        assert text.count(old) == 1
        text = text.replace(old, new)
    (tmp_path / "spoiled.ipynb").write_text(text, encoding="utf-8")
    shutil.copy(MANUAL / "conftest.py", tmp_path)
    options = ["--nbval", "--nbval-current-env", "--nbval-sanitize-with", MANUAL / "sanitize.cfg"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *options], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert "3 failed" in result.stdout
