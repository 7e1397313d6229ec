"""What a worker process does: gives one file a mark for one exercise, and then waits for the next."""

import contextlib
import functools
import os
import runpy
import signal
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from nbgpu.cli.grading.submission import Submission, Unreadable
from nbgpu.compiler.mangling import unqualified
from nbgpu.errors import ArgumentError, Error
from nbgpu.exercises import Exercise
from nbgpu.exercises.judge import judge
from nbgpu.runtime.context import set_device


class Mark(NamedTuple):
    result: str  # A verdict's kind, or "missing", "unreadable", "compile", "limit" or "error".
    message: str


class MarkingTask(NamedTuple):
    path: Path
    exercise: str
    fatal_stages: dict[str, Mark]  # The file's stages that have ended a worker, and so are not tried again.


class _FatalStage(Exception):
    """This stage has ended a worker before. The argument is the `Mark` that it got then."""


def load_exercises(path: Path) -> dict[str, Exercise]:
    """Runs the teacher's file, and returns the exercises that it defines or names, in order."""
    if not path.is_file():
        raise ArgumentError(f"there is no file {path}\n  The first argument is the Python file with the exercises.")
    if path.suffix != ".py":  # Or a slip on the command line would run a submission.
        raise ArgumentError(f"{path} is not a .py file\n  The first argument is the Python file with the exercises.")
    sys.path.insert(0, str(path.absolute().parent))
    with contextlib.redirect_stdout(sys.stderr):
        names = runpy.run_path(str(path), run_name=path.stem)
    found = {item.name: item for item in names.values() if isinstance(item, Exercise)}
    if not found:
        raise ArgumentError(f"{path} has no exercises\n  Write one with @exercises.exercise.")
    return found


def serve(connection: Any, course: Path) -> None:
    """Answers each `MarkingTask` with the name of each stage as it begins, and then with a `Mark`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends us.
    os.dup2(2, 1)  # Its standard output is the table.
    exercises = load_exercises(course)
    warnings.simplefilter("ignore")
    connection.send("ready")
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            task = connection.recv()
            enter = functools.partial(_enter, connection, task)
            connection.send(_mark(task.path, exercises[task.exercise], course.parent, enter))


def _enter(connection: Any, task: MarkingTask, stage: str) -> None:
    if stage in task.fatal_stages:
        raise _FatalStage(task.fatal_stages[stage])
    connection.send(stage)


def _mark(path: Path, exercise: Exercise, course_folder: Path, enter: Callable[[str], None]) -> Mark:
    try:
        set_device(exercise.device)
        enter("Reading the file")
        submission = _read(path, course_folder)
        for cell in submission.cells_that_may_define(exercise.name):
            enter(f"Compiling {cell.source.label}")
            module = submission.compile(cell)
            if names := [name for name in module if unqualified(name) == exercise.name]:
                enter(f"Checking {exercise.name}")
                verdict = judge(exercise, module[min(names, key=len)])
                return Mark(verdict.kind, verdict.text.removeprefix(f"{exercise.name}: ").partition(". ")[2])
        return Mark("missing", f"There is no kernel called {exercise.name}.")
    except _FatalStage as error:
        return error.args[0]
    except Unreadable as error:
        return Mark("unreadable", str(error))
    except Error as error:
        return Mark("compile", str(error))
    except Exception as error:  # The exercise's own, or ours. The other submissions must still get their marks.
        return Mark("error", f"{type(error).__name__}: {error}")


_read = functools.lru_cache(maxsize=1)(Submission)
