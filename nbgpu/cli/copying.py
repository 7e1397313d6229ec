"""Brings a reader's folder up to date, and loses nothing that the reader has written.

A record in the folder holds the digest of each file as it was put there. Only a file that still has that digest is ever
replaced or removed.
"""

import hashlib
import itertools
import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

RECORD = ".nbgpu-manual.json"
NOT_A_FILE = "not a file"


@dataclass
class Changes:
    """What became of the files, by their paths in the folder."""

    added: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    edited: list[str] = field(default_factory=list)  # The reader's version began as the current one.
    stale: dict[str, str] = field(default_factory=dict)  # It began as an older one. The current one is at the value.
    foreign: dict[str, str] = field(default_factory=dict)  # It never was the manual's.
    blocked: list[str] = field(default_factory=list)  # A link or a file stands where its folder should be.


def update(folder: Path, files: Mapping[str, bytes]) -> Changes:
    """`folder` must exist, and have no links in its path."""
    copy = _Folder(folder)
    before = dict(copy.record)
    try:
        in_use = {copy.put(name, content) for name, content in files.items()}
        for name in sorted(copy.record.keys() - in_use - files.keys()):
            copy.retire(name)
    finally:
        if copy.record != before:
            _write(folder / RECORD, json.dumps(copy.record, indent=0, sort_keys=True).encode())
    return copy.changes


class _Folder:
    def __init__(self, folder: Path) -> None:
        self.folder, self.changes = folder, Changes()
        try:
            self.record: dict[str, str] = dict(json.loads((folder / RECORD).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            self.record = {}  # Then every file that differs counts as the reader's.

    def put(self, name: str, content: bytes) -> str:
        """Returns the name of the file that has this version, or edits of it."""
        if not self._is_reachable(name):
            self.changes.blocked.append(name)
            return name
        wanted, path = _digest(content), PurePosixPath(name)
        found = self._digest_of(name)
        if found is None or found in (wanted, self.record.get(name)):
            if found != wanted:
                _write(self.folder / name, content)
                (self.changes.updated if found else self.changes.added).append(name)
            self.record[name] = wanted
            return name
        for number in itertools.count(1):
            spare = str(path.with_stem(f"{path.stem}.new{number if number > 1 else ''}"))
            found, recorded = self._digest_of(spare), self.record.get(spare)
            if found is None and recorded == wanted:  # The reader has merged it, or moved it over the old one.
                self.record[name] = wanted
            if self.record.get(name) == wanted:
                self.changes.edited.append(name)
                return name
            if found in (None, recorded) and found != wanted:
                _write(self.folder / spare, content)
            elif wanted not in (found, recorded):
                continue  # The reader has edited an older spare too.
            break
        self.record[spare] = wanted
        (self.changes.stale if name in self.record else self.changes.foreign)[name] = spare
        return spare

    def retire(self, name: str) -> None:
        recorded = self.record.pop(name)
        if self._is_reachable(name) and (self.folder / name).is_file() and self._digest_of(name) == recorded:
            (self.folder / name).unlink()
            self.changes.removed.append(name)

    def _is_reachable(self, name: str) -> bool:
        """Says whether plain folders lead to it, from this one."""
        parent = (self.folder / name).parent
        if not parent.is_relative_to(self.folder) or ".." in parent.parts:
            return False
        steps = [self.folder / step for step in (self.folder / name).relative_to(self.folder).parents]
        return not any(step.is_symlink() or step.resolve() != step or step.is_file() for step in steps)

    def _digest_of(self, name: str) -> str | None:
        path = self.folder / name
        if path.is_symlink() or (path.exists() and not path.is_file()):
            return NOT_A_FILE
        return _digest(path.read_bytes()) if path.exists() else None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _write(path: Path, content: bytes) -> None:
    """Swaps the whole file in, so that an interrupt leaves no half of one, and a hard link to the old one is spared."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
