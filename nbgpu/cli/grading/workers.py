"""Runs the marking in other processes, since the compiler can be made to hang, fill the memory or crash."""

import contextlib
import multiprocessing
import queue
import threading
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from nbgpu.cli.grading.marking import Mark, MarkingTask, serve
from nbgpu.errors import Error

MOST_MEMORY_BYTES = 2 << 30
POLL_SECONDS = 0.1
IDLE_FACTOR = 20  # Time counts on the CPU, so that a busy machine fails no one. This ends a worker that only waits.


class MarkingWorker:
    """Owns one process, which it starts when needed and kills when a stage of a task goes over a limit."""

    def __init__(self, course: Path, seconds: float, is_stopping: threading.Event) -> None:
        self._course, self._seconds, self._is_stopping = course, seconds, is_stopping
        self._process: Any = None

    def mark(self, task: MarkingTask) -> Mark:
        if self._process is None:
            self._start()
        self._connection.send(task)
        stage = "Starting"
        while True:
            try:
                message = self._receive()
            except _Ended as ending:
                self.stop(patience_seconds=0)
                task.fatal_stages[stage] = Mark(ending.args[0], f"{stage} {ending.args[1]}.")
                return task.fatal_stages[stage]
            if isinstance(message, Mark):
                return message
            stage = message

    def stop(self, patience_seconds: float) -> None:
        """An idle process ends by itself once its pipe is closed, and then removes its temporary files."""
        if self._process:
            family = self._family()
            self._connection.close()
            self._process.join(patience_seconds)
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            self._process.join()
            self._process = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs, self._course))
        self._process.start()
        theirs.close()
        try:
            self._connection.recv()
        except EOFError:
            raise Error(f"a worker process could not load {self._course}") from None

    def _receive(self) -> str | Mark:
        started = time.monotonic()
        cpu_seconds = None
        try:
            while not self._connection.poll(POLL_SECONDS):
                spent, memory_bytes = self._usage()  # Most stages end before this is needed.
                cpu_seconds = spent if cpu_seconds is None else cpu_seconds
                is_late = (
                    spent - cpu_seconds > self._seconds or time.monotonic() - started > IDLE_FACTOR * self._seconds
                )
                if is_late or self._is_stopping.is_set():
                    raise _Ended("limit", f"took more than {self._seconds:g} seconds")
                if memory_bytes > MOST_MEMORY_BYTES:
                    raise _Ended("limit", f"took more than {MOST_MEMORY_BYTES >> 30} GiB of memory")
            return self._connection.recv()
        except (EOFError, ConnectionError):
            raise _Ended("error", "crashed its process") from None

    def _usage(self) -> tuple[float, int]:
        """Returns the CPU seconds and the bytes of the process and its children, such as the compiler."""
        seconds, size_bytes = 0.0, 0
        for member in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                seconds += sum(member.cpu_times()[:4])
                size_bytes += member.memory_info().rss
        return seconds, size_bytes

    def _family(self) -> list[Any]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(self._process.pid)
            return [process, *process.children(recursive=True)]
        return []


class _Ended(Exception):
    """Its arguments are the result, and what happened."""


def mark_all(
    course: Path, exercises: Sequence[str], paths: Sequence[Path], jobs: int, seconds: float
) -> Generator[list[Mark], None, None]:
    """Yields each file's marks, in order."""
    is_stopping = threading.Event()
    workers = [MarkingWorker(course, seconds, is_stopping) for _ in range(jobs)]
    idle: queue.SimpleQueue[MarkingWorker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def mark_file(path: Path) -> list[Mark]:
        worker = idle.get()
        fatal_stages: dict[str, Mark] = {}
        try:
            return [
                worker.mark(MarkingTask(path, name, fatal_stages)) for name in exercises if not is_stopping.is_set()
            ]
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(jobs)
    try:
        yield from threads.map(mark_file, paths)
    finally:
        is_stopping.set()
        threads.shutdown(cancel_futures=True)
        for worker in workers:
            worker.stop(patience_seconds=5)
