"""What a program's process tells its parent. Each message is pickled to a file as it happens, so a crash loses none."""

import contextlib
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

from nbgpu.errors import HostFault, KernelWarning
from nbgpu.programs.build import BuiltProgram
from nbgpu.runtime.regions import LaunchCopy


class ProgramJob(NamedTuple):
    """The one message that goes the other way."""

    executable: BuiltProgram
    arguments: list[str]  # From `argv[0]` on.
    check: str


class FailedCall(NamedTuple):
    fault: HostFault
    is_read: bool  # Whether the program took the call's result.


class LastErrorRead(NamedTuple):
    """The program has asked for the error of the calls that failed so far."""


class FirstLaunch(NamedTuple):
    """The program has run a kernel."""


class FaultedLaunch(NamedTuple):
    """Comes before the fault, whose text starts with `report`."""

    report: str
    copy: LaunchCopy


# An exception has ended the program.
Message: TypeAlias = FailedCall | LastErrorRead | FirstLaunch | FaultedLaunch | KernelWarning | Exception
MESSAGES_FILE, CRASH_FILE = "messages", "crash"


def send(folder: Path, message: Message) -> None:
    with open(folder / MESSAGES_FILE, "ab") as file:
        file.write(pickle.dumps(message))


def received(folder: Path) -> Iterator[Message]:
    with contextlib.suppress(FileNotFoundError, EOFError), open(folder / MESSAGES_FILE, "rb") as file:
        while True:
            yield pickle.load(file)
