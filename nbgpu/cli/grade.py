"""`nbgpu grade`: finds the submissions, and writes their marks as CSV."""

import argparse
import contextlib
import csv
import io
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from nbgpu.errors import ArgumentError
from nbgpu.host import core_count

COLUMNS = ("file", "exercise", "passed", "result", "message")
TIME_LIMIT_SECONDS = 10.0
LONGEST_MESSAGE = 1000
# A spreadsheet runs a field that starts like this. In many countries it also ends a field at a semicolon.
FORMULA = '"*[-+=@\uff0d\uff0b\uff1d\uff20]'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("course", type=Path, metavar="EXERCISES.py", help="the file that defines the exercises")
    parser.add_argument(
        "given", type=Path, nargs="+", metavar="FILE", help="a notebook, a .cu file or a folder of them"
    )
    parser.add_argument("--jobs", "-j", type=int, metavar="N", help="how many processes to use (default: the cores)")
    parser.add_argument(
        "--time-limit",
        type=float,
        default=TIME_LIMIT_SECONDS,
        metavar="SECONDS",
        help="CPU time for compiling a cell, and again for checking a kernel (default: %(default)g)",
    )


def grade(course: Path, given: Sequence[Path], jobs: int | None, time_limit: float) -> int:
    """Checks notebooks and .cu files against a teacher's exercises, and prints CSV."""
    from tqdm import tqdm

    from nbgpu.cli.grading.marking import load_exercises
    from nbgpu.cli.grading.submission import SUFFIXES
    from nbgpu.cli.grading.workers import mark_all

    if (jobs is not None and jobs < 1) or not time_limit > 0:
        raise ArgumentError("--jobs and --time-limit must be above zero")
    exercises = list(load_exercises(course))
    paths = list(dict.fromkeys(path for item in given for path in _submissions(item, SUFFIXES)))
    if not paths:
        raise ArgumentError(f"there are no {' or '.join(SUFFIXES)} files in {', '.join(map(str, given))}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(COLUMNS)
    cores = core_count()
    with contextlib.closing(mark_all(course, exercises, paths, jobs or cores, time_limit)) as marked:
        progress = tqdm(marked, total=len(paths), unit="file", leave=False, disable=sys.stdout.isatty() or None)
        for marks, path in zip(progress, paths):
            for name, (result, message) in zip(exercises, marks):
                table.writerow([_as_text(str(path)), name, result == "passed", result, _as_text(message)])
    return 0


def _submissions(given: Path, suffixes: Sequence[str]) -> Iterator[Path]:
    if not os.path.lexists(given):
        raise ArgumentError(f"there is no file or folder {given}")
    if not given.is_dir():
        yield given
        return
    for path in sorted(given.rglob("*")):
        # Jupyter's checkpoints are hidden, as are the `._` files of an archive made on a Mac.
        is_hidden = any(part.startswith(".") for part in path.relative_to(given).parts)
        if path.suffix.lower() in suffixes and not is_hidden and not path.is_dir():
            yield path


def _as_text(text: str) -> str:
    """Returns one line that a spreadsheet shows as it is."""
    line = " ".join(text.split())[:LONGEST_MESSAGE]
    line = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
    return re.sub(f"(^|;)(?={FORMULA})", r"\1'", line)
