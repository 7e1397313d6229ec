"""`nbgpu manual`."""

import importlib.util
import os
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path

from nbgpu.cli import copying, pages
from nbgpu.errors import ArgumentError
from nbgpu.wording import counted

FOLDER = "nbgpu-manual"
FIRST_CHAPTER = "01_first_thread.ipynb"
# Only those beside nbgpu will do: the kernels of a Jupyter from elsewhere could not import it.
FRONT_ENDS = {"jupyterlab": "JupyterLab", "notebook": "Jupyter Notebook"}


def manual(directory: str | None, copy_only: bool) -> int:
    """copy the manual to a folder, keeping your edits, and open it"""
    if directory is None:
        directory = "." if Path(copying.RECORD).exists() else FOLDER
    folder = _folder(directory)
    files = pages.gather()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        changes = copying.update(folder, files)
    except OSError as error:
        path = error.filename2 or error.filename
        is_a_file = isinstance(error, FileExistsError) and path == str(folder)
        cause = "it is not a folder" if is_a_file else f"{error.strerror} ({path or folder})"
        raise ArgumentError(
            f"the manual cannot be copied to {folder}: {cause}\n  Name a folder that you can write to."
        ) from None
    print(*_report(folder, changes), sep="\n")
    return 0 if copy_only else _open(folder)


def _folder(directory: str) -> Path:
    if not directory.strip():
        raise ArgumentError(f"the folder's name is empty\n  Name one, or leave it out for {FOLDER}.")
    folder = Path(os.path.realpath(os.path.expanduser(directory)))
    if any(folder.is_relative_to(original) for original in (pages.PACKAGE, pages.ROOT / "manual")):
        raise ArgumentError(f"{folder} is part of nbgpu itself\n  Name another folder, for a copy of your own.")
    return folder


def _report(folder: Path, changes: copying.Changes) -> Iterator[str]:
    groups = {"copied": changes.added, "updated": changes.updated, "removed": changes.removed}
    groups["kept with your edits"] = [*changes.edited, *changes.stale]
    counts = [f"{counted(len(names), 'file')} {verb}" for verb, names in groups.items() if names]
    yield f"The manual is in {folder}: {', '.join(counts) or 'nothing needed copying'}."
    for name, spare in changes.stale.items():
        yield f"  {name} is stale: it has your edits, but the manual's has changed. The new version is {spare}."
    for name, spare in changes.foreign.items():
        yield f"  {name} was there already, and is left as it was. The manual's version is {spare}."
    if changes.stale:
        yield "  Take what you want from a new version, and then delete it; or move it over your own."
    for parent in sorted({Path(name).parts[0] for name in changes.blocked}):
        yield f"  Files under {parent} were skipped: a link or a file stands in place of their folder."


def _open(folder: Path) -> int:
    front_end = next(filter(importlib.util.find_spec, FRONT_ENDS), None)
    if front_end is None:
        python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
        print(
            f"Jupyter is not installed. Install it, and run this command again:\n  {python} -m pip install jupyterlab"
        )
        print(f"Or open {folder / FIRST_CHAPTER} in an editor that runs notebooks.")
        return 0
    print(f"Starting {FRONT_ENDS[front_end]}. Press Ctrl-C to stop it.", flush=True)
    # In this process, so that Ctrl-C and the exit status are Jupyter's own.
    sys.argv = [front_end, f"--notebook-dir={folder}", str(folder / FIRST_CHAPTER)]
    runpy.run_module(front_end, run_name="__main__")
    return 0
