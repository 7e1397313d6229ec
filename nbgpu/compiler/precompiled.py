"""Precompiled headers, which spare an edit the cost of reading CUB again.

NVRTC's files hold addresses, so they serve only the process that made them. It also never notices that a header has
changed, so each combination of headers and options gets a folder of its own.
"""

import atexit
import contextlib
import functools
import os
import re
import shutil
import tempfile
from pathlib import Path

from nbgpu.compiler import cache
from nbgpu.compiler.unit import MAIN_FILE, Unit

HEAP_BYTES = 640 << 20  # CUB overflows the default, and NVRTC then quietly stays slow.
LIMIT_BYTES = 1 << 30
LIMIT_FOLDERS = 32


def split(unit: Unit) -> tuple[str, str]:
    """Splits the source after the last include that is worth precompiling. What follows may change for free."""
    # The log of a precompiled header is not repeated, and only the log tells us of template kernels.
    has_kernels = any("__global__" in text for name, text in unit.texts.items() if name != MAIN_FILE)
    lines = unit.texts[MAIN_FILE].split("\n")
    end = depth = 0
    for text, line in unit.source.tokens:
        directive = re.match(r"#\s*(\w*)", text)
        if not directive or directive[1] == "line" or (has_kernels and "/nbgpu/header_" in lines[line - 1]):
            break
        depth += directive[1].startswith("if") - (directive[1] == "endif")
        if depth == 0 and directive[1] == "include":
            end = line + text.count("\n")
    return "\n".join(lines[:end]), "\n".join([f"\n#pragma nv_hdrstop\n#line {end + 1}", *lines[end:]])


def flags(key: str) -> list[str]:
    """Returns the options that keep precompiled headers under `key`, or none if the disk will not have them."""
    try:
        root = _process_folder(os.getpid(), cache.directory())
        folder = root / key[:16]
        if not folder.exists():
            _make_room(root)
            folder.mkdir(parents=True)
        os.utime(folder)
    except OSError:
        return []
    return ["--pch", f"--pch-dir={folder}", "--pch-messages=false"]


def _make_room(root: Path) -> None:
    total = 0
    for count, folder in enumerate(sorted(root.glob("*/"), key=lambda folder: -folder.stat().st_mtime)):
        total += sum(file.stat().st_size for file in folder.iterdir())
        if total > LIMIT_BYTES or count >= LIMIT_FOLDERS:
            shutil.rmtree(folder, ignore_errors=True)


@functools.cache
def _process_folder(process: int, cache_directory: Path) -> Path:
    import filelock  # Slow to import, and not needed while the cache hits.

    parent = cache_directory / "precompiled"
    parent.mkdir(parents=True, exist_ok=True)
    # A restarted notebook never cleans up. Its lock dies with it, which tells us that its folder is litter.
    for abandoned in parent.glob("*.lock"):
        with contextlib.suppress(OSError), filelock.FileLock(abandoned, timeout=0):
            shutil.rmtree(abandoned.with_suffix(""), ignore_errors=True)
            abandoned.unlink()
    folder = Path(tempfile.mkdtemp(dir=parent))
    lock = filelock.FileLock(folder.with_suffix(".lock"), timeout=1, thread_local=False)
    lock.acquire()

    @atexit.register
    def remove() -> None:
        if os.getpid() == process:
            shutil.rmtree(folder, ignore_errors=True)
            lock.release()

    return folder
