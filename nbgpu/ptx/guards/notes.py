"""The PTX with which a thread reports a fault, and with which a loop notices that its launch must end."""

import itertools
import re
from collections.abc import Sequence

from nbgpu.ptx.guards.layout import (
    HOST,
    NOTE_COUNT,
    NOTE_WORDS,
    NOTES,
    PAYLOAD_BITS,
    SERIAL_SHIFT,
    THREAD_BITS,
    VALUE_WORDS,
    Guarded,
    GuardSite,
    Host,
    Note,
)
from nbgpu.ptx.guards.spelling import call
from nbgpu.ptx.indices import MOST_AXES

REPORT, FAIL, STOP, QUIT = "nbgpu_report", "$nbgpu_fail", "$nbgpu_stop", "$nbgpu_quit"
PASSES_BEFORE_POLLING, PASSES_BETWEEN_POLLS = 64, 1024
NANOSECONDS_BETWEEN_HOST_READS = 50_000_000  # Host memory is slow to read, so a launch that ends sooner never does.
NANOSECONDS_AFTER_FAULT = 1_000_000_000  # Threads that wait for one that faulted would wait for ever.

REGISTERS = f"""
.reg .pred %g_ok, %g_test, %g_skips, %g_is_finishing, %g_is_stopped; .reg .b32 %g_site, %g_low, %g_word, %g_turns;
.reg .b64 %g_launch, %g_note, %g_address, %g_value, %g_start, %g_limit, %g_offset, %g_best;
.reg .b64 %g_detail<{2 * MOST_AXES}>;
"""
FIND_NOTE = (
    f"bfe.u64 %g_limit, %g_launch, {SERIAL_SHIFT}, {NOTE_COUNT.bit_length() - 1}; mov.u64 %g_note, {NOTES};\n"
    f"mad.lo.u64 %g_note, %g_limit, {8 * NOTE_WORDS}, %g_note;\n"
)
IS_INTERRUPTED = (
    f"and.b64 %g_limit, %g_launch, 1; mov.u64 %g_offset, {HOST}; mad.lo.u64 %g_offset, %g_limit, 8, %g_offset;\n"
    f"ld.volatile.global.u64 %g_limit, [%g_offset+{8 * Host.STOP}]; setp.le.u64 %g_test, %g_launch, %g_limit;\n"
)
ALERT = f"[{NOTES}+{8 * Note.ALERT}]"
LEAVE_LOOPS = "mov.pred %g_is_finishing, 1; mov.pred %g_is_stopped, 1;"
SET_ATTENTION = f"mov.u32 %g_low, 1; st.volatile.global.u32 [{HOST}+{8 * Host.ATTENTION}], %g_low;\n"


def _at(word: int) -> str:
    return f"[%g_note+{8 * word}]"


NOTE_STOP = f"st.volatile.global.u64 {_at(Note.STOPPED)}, %g_launch; st.volatile.global.u64 {ALERT}, %g_launch;\n"


def _report(details: int = 0) -> str:
    """Notes the site, the value and some details, unless a lower thread has. A fault after an interrupt is ignored."""
    payloads: dict[int, str] = {Note.SITE: "cvt.u64.u32 %g_offset, %g_site;"}
    values = {Note.DETAILS + VALUE_WORDS * number: f"%g_detail{number}" for number in range(details)}
    for (word, value), part in itertools.product({Note.VALUE: "%g_value", **values}.items(), range(VALUE_WORDS)):
        payloads[word + part] = f"bfe.u64 %g_offset, {value}, {PAYLOAD_BITS * part}, {PAYLOAD_BITS};"
    stores = "\n".join(
        f"{load} or.b64 %g_offset, %g_offset, %g_best; red.global.max.u64 {_at(word)}, %g_offset;"
        for word, load in payloads.items()
    )
    return f"""{{
        .reg .b32 %g_x, %g_y, %g_z, %g_width, %g_height;
        {FIND_NOTE}
        ld.volatile.global.u64 %g_start, {_at(Note.LAUNCH)}; setp.eq.u64 %g_test, %g_start, %g_launch;
        @%g_test bra $g_count;
        ld.volatile.global.u64 %g_limit, {ALERT}; setp.eq.u64 %g_test, %g_limit, 0; @%g_test bra $g_claim;
        {IS_INTERRUPTED} @%g_test bra $g_done;
        $g_claim: mov.u64 %g_start, %globaltimer; add.u64 %g_best, %g_start, {NANOSECONDS_AFTER_FAULT};
        atom.global.cas.b64 %g_start, {_at(Note.LAUNCH)}, 0, %g_launch; setp.eq.u64 %g_test, %g_start, 0;
        @%g_test st.volatile.global.u64 {_at(Note.DEADLINE)}, %g_best;
        setp.eq.or.u64 %g_test, %g_start, %g_launch, %g_test; @%g_test bra $g_count;
        red.global.max.u64 {_at(Note.LATER)}, %g_launch; bra $g_done;
        $g_count: red.global.add.u64 {_at(Note.FAULTS)}, 1;
        mov.u32 %g_x, %ctaid.x; mov.u32 %g_y, %ctaid.y; mov.u32 %g_z, %ctaid.z;
        mov.u32 %g_width, %nctaid.x; mov.u32 %g_height, %nctaid.y;
        mad.lo.u32 %g_y, %g_z, %g_height, %g_y; cvt.u64.u32 %g_best, %g_x;
        mad.wide.u32 %g_best, %g_y, %g_width, %g_best;
        mov.u32 %g_x, %tid.x; mov.u32 %g_y, %tid.y; mov.u32 %g_z, %tid.z;
        mov.u32 %g_width, %ntid.x; mov.u32 %g_height, %ntid.y;
        mad.lo.u32 %g_y, %g_z, %g_height, %g_y; mad.lo.u32 %g_x, %g_y, %g_width, %g_x; cvt.u64.u32 %g_offset, %g_x;
        min.u64 %g_best, %g_best, {(1 << 64 - PAYLOAD_BITS - THREAD_BITS) - 2}; shl.b64 %g_best, %g_best, {THREAD_BITS};
        or.b64 %g_best, %g_best, %g_offset; not.b64 %g_best, %g_best; shl.b64 %g_best, %g_best, {PAYLOAD_BITS};
        atom.global.max.u64 %g_start, {_at(Note.THREAD)}, %g_best; setp.ge.u64 %g_test, %g_start, %g_best;
        @%g_test bra $g_done;
        {stores}
        {SET_ATTENTION}
        $g_done: }}
    """


class Notes:
    """Numbers a program's labels and sites, and writes what its threads do about a fault.

    Usually the thread exits. But the context ends if a block exits with tensor memory, or while others of its cluster
    still use its shared memory. So in a program that `must_finish`, the thread skips the instruction, and from then on
    every mbarrier wait and all asynchronous work. Once it is stopped, it leaves each loop at its end.
    """

    def __init__(self, guarded: Guarded, must_finish: bool) -> None:
        self._sites, self.must_finish, self._label_count = guarded.sites, must_finish, 0

    def label(self) -> str:
        self._label_count += 1
        return f"$nbgpu_{self._label_count}"

    def pick(self, site: GuardSite) -> str:
        return f"mov.u32 %g_site, {self._sites.setdefault(site, len(self._sites))};\n"

    def fail(self, site: GuardSite | None, value: str = "0", details: Sequence[str] = ()) -> str:
        """With no `site`, one has been picked. The code after this is reached only in a program that must finish."""
        code = f"{self.pick(site) if site else ''}mov.b64 %g_value, {value}; "
        code += "".join(f"mov.b64 %g_detail{number}, {detail}; " for number, detail in enumerate(details))
        if not self.must_finish:
            return f"{code}bra {FAIL}{len(details)};\n"
        done = self.label()
        report = _report(len(details)) if details else call(REPORT, ["%g_launch", "%g_offset", "%g_value"], [])
        return (
            f"{code}@%g_is_finishing bra {done}; cvt.u64.u32 %g_offset, %g_site; {report}"
            f"{done}: mov.pred %g_skips, 1; mov.pred %g_is_finishing, 1;\n"
        )

    def unless(self, test: str, site: GuardSite, value: str = "0", details: Sequence[str] = ()) -> str:
        """Fails unless `test` leaves `%g_test` true."""
        done = self.label()
        return f"{test} @%g_test bra {done};\n{self.fail(site, value, details)}{done}:\n"

    def poll(self, passes: int = 1) -> str:
        """Goes in a loop, and counts as that many passes. It ends the thread after an interrupt or an old fault."""
        done, wait, stop = self.label(), self.label(), self.label() if self.must_finish else STOP
        finish = f"bra {done}; {stop}: {NOTE_STOP}{SET_ATTENTION} {LEAVE_LOOPS}" if self.must_finish else ""
        return f"""sub.s32 %g_turns, %g_turns, {passes}; setp.gt.s32 %g_test, %g_turns, 0; @%g_test bra {done};
            mov.u32 %g_turns, {PASSES_BETWEEN_POLLS}; {FIND_NOTE} mov.u64 %g_start, %globaltimer;
            ld.volatile.global.u64 %g_limit, {_at(Note.NEXT_HOST_READ)}; setp.lt.u64 %g_test, %g_start, %g_limit;
            @%g_test bra {done};
            ld.volatile.global.u64 %g_limit, {_at(Note.WATCHED)}; setp.ne.u64 %g_test, %g_limit, %g_launch;
            ld.volatile.global.u64 %g_limit, {ALERT}; setp.eq.and.u64 %g_test, %g_limit, 0, %g_test;
            @%g_test bra {wait};
            {IS_INTERRUPTED} ld.volatile.global.v2.u64 {{%g_offset, %g_limit}}, {_at(Note.LAUNCH)};
            sub.u64 %g_limit, %g_limit, 1; setp.lt.u64 %g_ok, %g_limit, %g_start;
            setp.eq.and.u64 %g_ok, %g_offset, %g_launch, %g_ok; or.pred %g_test, %g_test, %g_ok; @%g_test bra {stop};
            {wait}: add.u64 %g_start, %g_start, {NANOSECONDS_BETWEEN_HOST_READS};
            st.volatile.global.u64 {_at(Note.WATCHED)}, %g_launch;
            st.volatile.global.u64 {_at(Note.NEXT_HOST_READ)}, %g_start;
            {finish}{done}:
        """

    def whole_warp(self) -> str:
        """Goes before an instruction that takes all 32 lanes. If any has faulted, the others follow it."""
        if self.must_finish:
            return "vote.sync.any.pred %g_skips, %g_skips, -1;\n"
        done = self.label()
        return (
            f"vote.sync.ballot.b32 %g_low, 1, -1; setp.eq.u32 %g_test, %g_low, 0xffffffff; @%g_test bra {done};\n"
            f"{FIND_NOTE}ld.volatile.global.u64 %g_limit, {_at(Note.LAUNCH)}; setp.ne.u64 %g_test, %g_limit, 0;\n"
            f"@%g_test bra {QUIT};\n{done}:\n"
        )

    def declarations(self) -> str:
        variables = f".visible .global .align 16 .b8 {NOTES}[{8 * NOTE_COUNT * NOTE_WORDS}];\n"
        variables += f".visible .global .align 8 .b8 {HOST}[{8 * len(Host)}];\n"
        return variables + self.must_finish * (
            f".func {REPORT}(.param .b64 nbgpu_launch, .param .b64 nbgpu_site, .param .b64 nbgpu_value) {{{REGISTERS}"
            "ld.param.b64 %g_launch, [nbgpu_launch]; ld.param.b32 %g_site, [nbgpu_site];"
            "ld.param.b64 %g_value, [nbgpu_value];\n"
            f"{_report()} ret; }}\n"
        )

    def beginning(self) -> str:
        flags = "mov.pred %g_skips, 0; mov.pred %g_is_finishing, 0; mov.pred %g_is_stopped, 0;\n" * self.must_finish
        return f"{REGISTERS}mov.u32 %g_turns, {PASSES_BEFORE_POLLING};\n{flags}"

    def ending(self, body: str) -> str:
        """Returns the labels that a function's `body` jumps to."""
        stop = f"{STOP}: {NOTE_STOP}{SET_ATTENTION} exit;\n" * (STOP in body)
        counts = sorted({int(count) for count in re.findall(rf"{re.escape(FAIL)}(\d+)", body)})
        fail = "exit;\n".join(f"{FAIL}{count}: {_report(count)}" for count in counts)
        return f"\nret;\n{stop}{fail}{QUIT}: exit;\n"
