"""The process that a program runs in: `python -m nbgpu.programs.child DEVICE FOLDER JOB NOTICES`.

It opens the device while its parent is still building, and then reads the `ProgramJob` from the descriptor JOB. Our own
text, such as a long launch's progress, goes to the descriptor NOTICES, so that the program's streams hold only its own.
"""

import io
import os
import pickle
import signal
import sys
import warnings
from pathlib import Path
from typing import NoReturn

from nbgpu.errors import Error, KernelWarning
from nbgpu.programs import messages
from nbgpu.programs.api import FUNCTIONS, devices
from nbgpu.programs.api.state import EARLY_ACCESS, Runtime
from nbgpu.programs.loader import Loader
from nbgpu.runtime.devices import open_backend
from nbgpu.runtime.launch import first_launch
from nbgpu.simulator.settings import launch_settings


def main(device: str, folder: Path, job_descriptor: int, notices_descriptor: int) -> NoReturn:
    with open(job_descriptor, "rb") as pipe:
        try:
            backend, _ = open_backend(device)
        except Error as error:
            messages.send(folder, error)
            sys.exit(1)
        job: messages.ProgramJob = pickle.load(pipe)
    loader = Loader(job.executable.loader)
    runtime = Runtime(job, backend, loader)
    for name in job.executable.imports & FUNCTIONS.keys():
        runtime.bind(name)

    # Python changes these for its own sake.
    for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    sys.stdout = io.TextIOWrapper(io.FileIO(1, "w", closefd=False), "utf-8", "replace", write_through=True)
    sys.stderr = io.TextIOWrapper(io.FileIO(notices_descriptor, "w"), "utf-8", "replace", write_through=True)
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", KernelWarning)
    warnings.showwarning = lambda message, *_, **__: runtime.send(message)

    crash_file = os.open(folder / messages.CRASH_FILE, os.O_WRONLY | os.O_CREAT)
    finish = runtime.entry_point("exit", _wait_for_reports)
    notice_access = runtime.entry_point(EARLY_ACCESS, Runtime.notice_access)
    with launch_settings(is_in_program=True):
        loader.run(job.executable.library, job.arguments, crash_file, finish, notice_access)


def _wait_for_reports(runtime: Runtime) -> None:
    """A kernel that is still running may yet fault, and a sample may yet find a race."""
    devices.synchronize(runtime)
    first_launch.wait_for_samples()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:]))
