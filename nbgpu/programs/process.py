"""The child process, as its parent sees it."""

import codecs
import contextlib
import os
import pickle
import selectors
import subprocess
import sys
from pathlib import Path
from typing import IO, Self, TextIO

from nbgpu.host import import_path
from nbgpu.programs.messages import ProgramJob
from nbgpu.programs.nvcc import kill_group

CHUNK_BYTES = 1 << 16
MOST_KEPT_BYTES = 256 << 20  # Of each stream's end. A program that prints for ever must not fill the memory.
POLL_SECONDS = 0.1


class Echo:
    """Shows one of the child's streams as it arrives, and keeps it."""

    def __init__(self, shown_on: TextIO) -> None:
        self._shown_on, self._kept = shown_on, bytearray()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, chunk: bytes) -> None:
        self._kept += chunk
        del self._kept[:-MOST_KEPT_BYTES]
        self._shown_on.write(self._decoder.decode(chunk, final=not chunk))
        self._shown_on.flush()

    @property
    def text(self) -> str:
        return self._kept.decode(errors="replace")


class ChildProcess:
    """Starts at once, so that it opens the device during the build. Leaving its `with` block kills it."""

    def __init__(self, device: str, folder: Path, stdin: IO[bytes] | None) -> None:
        job_output, job_input = os.pipe()
        notices_output, notices_input = os.pipe()
        self._job_pipe, self._notices = open(job_input, "wb"), open(notices_output, "rb")  # noqa: SIM115
        descriptors = (job_output, notices_input)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "nbgpu.programs.child", device, str(folder), *map(str, descriptors)],
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | import_path(),
            pass_fds=descriptors,
            start_new_session=True,  # So that whatever it starts can be ended with it.
        )
        for descriptor in descriptors:
            os.close(descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process, self._notices:
            kill_group(self._process.pid)
        with contextlib.suppress(BrokenPipeError):
            self._job_pipe.close()

    def run(self, job: ProgramJob) -> tuple[int, str, str]:
        """Returns the exit status, negative for a signal, and the two streams."""
        with contextlib.suppress(BrokenPipeError), self._job_pipe:  # If it has ended, it has said why.
            pickle.dump(job, self._job_pipe)
        stdout, stderr = Echo(sys.stdout), Echo(sys.stderr)
        echoes = {self._process.stdout: stdout, self._process.stderr: stderr, self._notices: Echo(sys.stderr)}
        with selectors.DefaultSelector() as selector:
            for pipe, echo in echoes.items():
                assert pipe is not None
                selector.register(pipe, selectors.EVENT_READ, echo)
            while selector.get_map():
                ready = selector.select(POLL_SECONDS)
                if not ready and self._process.poll() is not None:  # A process that it left behind has the pipes.
                    kill_group(self._process.pid)
                for key, _ in ready:
                    key.data.add(chunk := os.read(key.fd, CHUNK_BYTES))
                    if not chunk:
                        selector.unregister(key.fileobj)
        return self._process.wait(), stdout.text, stderr.text
