"""Keeps the compiler's output on disk. Any trouble with a file counts as a miss."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import platformdirs

LIMIT_BYTES = 512 << 20
FORMAT = 1
DIGEST_BYTES = 32
LENGTH_BYTES = 8


class Output(NamedTuple):
    ptx: str
    cubin: bytes
    log: str
    symbol: str = ""  # The name expression, lowered.


def directory() -> Path:
    return Path(os.environ.get("NBGPU_CACHE_DIR") or platformdirs.user_cache_dir("nbgpu", appauthor=False))


def key_of(*inputs: object) -> str:
    return hashlib.sha256(ascii((FORMAT, inputs)).encode()).hexdigest()


def load(key: str) -> Output | None:
    parts = load_parts(key)
    return Output(parts[0].decode(), parts[1], parts[2].decode(), parts[3].decode()) if parts else None


def store(key: str, output: Output) -> None:
    store_parts(key, [part.encode() if isinstance(part, str) else part for part in output])


def load_parts(key: str) -> list[bytes] | None:
    path = directory() / "compiled" / key
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, rest = content[:DIGEST_BYTES], content[DIGEST_BYTES:]
    if digest != _digest(key, rest):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # The least recently used entries go first.
    parts = []
    while rest:
        end = LENGTH_BYTES + int.from_bytes(rest[:LENGTH_BYTES])
        parts.append(rest[LENGTH_BYTES:end])
        rest = rest[end:]
    return parts


def store_parts(key: str, parts: Iterable[bytes]) -> None:
    folder = directory() / "compiled"
    content = b"".join(len(part).to_bytes(LENGTH_BYTES) + part for part in parts)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        _prune_once(folder)
        # A rename is all or nothing, so other processes never see half an entry, and no lock can be left behind.
        handle, draft = tempfile.mkstemp(dir=folder)
        try:
            with open(handle, "wb") as file:
                file.write(_digest(key, content) + content)
            os.replace(draft, folder / key)
        finally:
            Path(draft).unlink(missing_ok=True)  # On a full disk, half an entry would take the last of the room.


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


@functools.cache
def _prune_once(folder: Path) -> None:
    total = 0
    for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime):
        total += entry.stat().st_size
        if total > LIMIT_BYTES:
            os.remove(entry)
