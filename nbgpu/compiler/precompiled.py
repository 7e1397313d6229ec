"""Precompiled headers, which spare an edit the cost of reading CUB again.

NVRTC's files hold addresses, so they serve only the process that made them. It also never notices that a header has
changed, so each combination of headers and options gets a folder of its own.
"""

import contextlib
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from nbgpu.compiler import cache
from nbgpu.compiler.source import TOKEN

if TYPE_CHECKING:
    from filelock import BaseFileLock

MARK_HEAD = "nbgpu head"
LIMIT_BYTES = 1 << 30
LIMIT_FOLDERS = 32


def split(text: str) -> tuple[str, str]:
    """Splits a source after the last include that is worth precompiling. What follows may change for free."""
    end = depth = 0
    for token in TOKEN.finditer(text):
        if token["comment"]:
            continue
        directive = re.match(r"#\s*(\w*)", token[0])
        if not directive or directive[1] == "line":
            break
        depth += directive[1].startswith("if") - (directive[1] == "endif")
        if depth == 0 and directive[1] == "include":
            end = token.end() + 1
    line = text.count("\n", 0, end) + 1
    return text[:end], f'#pragma message("{MARK_HEAD}")\n#pragma nv_hdrstop\n#line {line}\n{text[end:]}'


class PrecompiledHeaders:
    """One process's files. Owns their folder, and the lock that shows the folder to be in use."""

    def __init__(self) -> None:
        self._is_usable = True
        self._head_logs: dict[str, str] = {}
        self._root: Path | None = None
        self._lock: BaseFileLock | None = None

    def flags(self, key: str) -> list[str]:
        """Returns the options that keep precompiled headers under `key`, or none if they cannot be kept."""
        if not self._is_usable:
            return []
        try:
            root = self._root if self._root and self._root.is_relative_to(cache.directory()) else self._claim_root()
            folder = root / key[:16]
            if not folder.exists():
                root.mkdir(parents=True, exist_ok=True)  # The cache may have been deleted.
                _make_room(root)
                if shutil.disk_usage(root).free < LIMIT_BYTES:
                    return []
                folder.mkdir()
            os.utime(folder)
        except (OSError, RuntimeError):  # Some versions of filelock cannot be imported once the main thread has ended.
            return []
        return ["--pch", f"--pch-dir={folder}", "--pch-messages=false"]

    def whole_log(self, key: str, log: str) -> str:
        """Puts back the log of a precompiled head, which NVRTC does not repeat. It names kernels and headers."""
        if MARK_HEAD not in log:
            return self._head_logs.get(key, "") + log
        self._head_logs[key] = log[: log.rfind("\n", 0, log.index(MARK_HEAD)) + 1]
        return log

    def give_up(self) -> None:
        self.remove()
        self._is_usable = False

    def remove(self) -> None:
        if self._root and self._lock:
            shutil.rmtree(self._root, ignore_errors=True)
            self._lock.release()
        self._root = self._lock = None

    def _claim_root(self) -> Path:
        import filelock  # Slow to import, and not needed while the cache hits.

        self.remove()
        parent = cache.directory() / "precompiled"
        parent.mkdir(parents=True, exist_ok=True)
        # A restarted notebook never cleans up. Its lock dies with it, which tells us that its folder is abandoned.
        for abandoned in parent.glob("*.lock"):
            with contextlib.suppress(OSError):
                with filelock.FileLock(abandoned, timeout=0):
                    shutil.rmtree(abandoned.with_suffix(""), ignore_errors=True)
                abandoned.unlink()
        root = Path(tempfile.mkdtemp(dir=parent))
        lock = filelock.FileLock(root.with_suffix(".lock"), timeout=1, thread_local=False)
        lock.acquire()
        self._root, self._lock = root, lock
        return root


def _make_room(root: Path) -> None:
    total = 0
    for count, folder in enumerate(sorted(root.glob("*/"), key=lambda folder: -folder.stat().st_mtime)):
        total += sum(file.stat().st_size for file in folder.iterdir())
        if total > LIMIT_BYTES or count >= LIMIT_FOLDERS:
            shutil.rmtree(folder, ignore_errors=True)
