"""This computer's cores, and the child processes that run on them."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import IO


def core_count() -> int:
    """Returns how many cores this process may use, which in a container or under `taskset` is not all of them."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def import_path() -> dict[str, str]:
    """Returns the environment variable with which a child finds the same modules as this process."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def start_child(
    command: Sequence[str], variables: dict[str, str], folder: str | None = None
) -> subprocess.Popen[bytes]:
    """Starts a process that takes its jobs through one pipe, and replies through another."""
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | variables,
        cwd=folder,
        process_group=0,  # Ctrl-C goes to a whole process group, and an idle child should outlive it.
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )


def end_child(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
    for pipe in filter(None, (process.stdin, process.stdout)):
        with contextlib.suppress(OSError):
            pipe.close()


def reply_pipe() -> IO[bytes]:
    """Runs in a child. It sends all printing to stderr from now on, so that none mixes with the replies."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return replies
