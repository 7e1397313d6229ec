"""What a guarded program and its host agree on. All words are 64 bits wide."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from nbgpu.ptx.syntax import SourceLine

# The variables that the host provides.
NOTES, HOST, FUNCTIONS, STACK_ROOM = "nbgpu_notes", "nbgpu_host", "nbgpu_functions", "nbgpu_stack_room"
# The functions that the text may call, but does not define.
FIND, BAD_STRING = "nbgpu_find", "nbgpu_bad_string"
PRINTF, PRINTF_BYTES = "nbgpu_printf", "nbgpu_printf_bytes"

BEFORE = 1  # Among the sizes, at this distance from a pointer's offset: the bytes of its array that precede it.

# A launch's number is `serial << SERIAL_SHIFT | the index of its guarded copy << 1 | whether it is in a graph`.
SERIAL_SHIFT = 20
NOTE_COUNT, NOTE_WORDS = 64, 64  # A launch uses the note at its serial number, modulo the count.
# The lowest thread's report is spread over several words. Each has the complement of the thread's number on top, so
# that `max` picks a whole report, and a note of zeros is empty.
PAYLOAD_BITS, THREAD_BITS, VALUE_WORDS = 22, 10, 3
TAG_SHIFT = 56
INVALID = 1 << TAG_SHIFT - 1  # In the size of a range in which no address is valid.


class Note(enum.IntEnum):
    """The words of one note."""

    LAUNCH = 0  # The launch that has faulted, and so owns the note.
    DEADLINE = 1  # When that launch's loops end, in case they wait for a thread that is gone.
    FAULTS = 2
    THREAD = 3
    SITE = 4
    VALUE = 5
    LATER = VALUE + VALUE_WORDS  # A launch that faulted while another owned the note.
    STOPPED = enum.auto()  # A launch whose loops were ended.
    WATCHED = enum.auto()  # A launch that has been seen in a long loop.
    NEXT_HOST_READ = enum.auto()  # When it next reads the host's words.
    ALERT = enum.auto()  # In the first note only: some launch was stopped, so the others look at once.
    DETAILS = enum.auto()  # Up to 16 more values: a bad index's indices, and then the shape.


class Host(enum.IntEnum):
    """The words of host memory that kernels reach."""

    ATTENTION = 0  # A kernel sets its low half when it has left a note or printed. The high half is the host's.
    STOP = 1  # Loops end in launches whose numbers are no higher.
    STOP_IN_GRAPHS = 2
    # A thread that cannot place an address asks for the range around it. Each of these words has the question's tag on
    # top, so neither side depends on the order in which the other's stores arrive.
    ASKED = 3
    START = 4
    SIZE = 5


class GuardedArray(NamedTuple):
    """What an address may point into."""

    space: str  # global, const, shared, local or param; "argument" for a buffer; "dynamic" for `extern __shared__`.
    symbol: str = ""
    offset: int = 0  # Of an argument among the packed ones; of a local array in its frame.
    size_bytes: int = 0


class GuardSite(NamedTuple):
    """What a note can be about. With an `array` its value is an offset in that; else an address."""

    trace: tuple[SourceLine, ...]
    ptx_line: int
    kind: str  # reads, writes or updates; or assert, trap, call, stack or format; or one of TMA's rules.
    array: GuardedArray | None = None
    width: int = 0
    element_bytes: int = 0
    ends_run: bool = False  # The access is the last of a run whose first was inside.
    condition: str = ""  # An `assert`'s.
    rank: int = 0  # If it is about a tensor's indices. The value is then the tensor's pointer.
    roots: frozenset[int] = frozenset()  # The offsets of the arguments that this pointer may come from.


@dataclass
class Guarded:
    """The text of a guarded copy, and what its host needs to load it and to read its notes."""

    text: str = ""
    sites: dict[GuardSite, int] = field(default_factory=dict)  # Each with its number.
    borrowed: list[str] = field(default_factory=list)  # The variables that must be the plain program's own.
    is_recursive: bool = False


def looks_up(text: str) -> bool:
    """Says whether some address in guarded code has no known origin."""
    return FIND in text or BAD_STRING in text
