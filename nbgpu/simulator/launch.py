"""One launch: calls the scheduler, and does what it asks for, until all threads have ended."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from nbgpu import errors
from nbgpu.faults import Fault
from nbgpu.simulator.checks.races.report import Race
from nbgpu.simulator.codegen.table import Team
from nbgpu.simulator.engine import deadlock, scheduler
from nbgpu.simulator.engine.deadlock import WHOLE_WARP, LivelockDetector
from nbgpu.simulator.engine.faults import BarrierMismatches, ThreadFaults
from nbgpu.simulator.engine.group import Group
from nbgpu.simulator.engine.machine import Machine, items_of
from nbgpu.simulator.engine.plugin import Plugin
from nbgpu.simulator.engine.progress import Progress
from nbgpu.simulator.executable import Executable
from nbgpu.simulator.exemptions import Exemption
from nbgpu.simulator.libc.output import PrintfOutput
from nbgpu.simulator.limits import too_large, too_many_waiting
from nbgpu.simulator.reports import Conflict, LaneFault, Party, SyncFault, party_lines
from nbgpu.simulator.settings import SETTINGS, STILL_RUNNING
from nbgpu.simulator.state.events import EventKind, LoggedEvent
from nbgpu.simulator.state.records import SchedulerStatus, SlotState, State
from nbgpu.sizes import WARP_SIZE

# All of these count thread instructions, and never seconds, so that a report reads the same on every machine.
FUEL = Plugin.fuel  # For each call of the scheduler.
LOOP_BUDGET = 1 << 17
EFFORT_OF_A_RETURN, EFFORT_OF_A_HELPER = 1 << 12, 16  # Charged for each return to Python, and each helped thread.
STEPS_OF_A_CALL, STEPS_OF_A_CALLER = 256, 8  # The same for `printf` and its like, towards a limit on steps.
EFFORT_AFTER_FAULT = 1 << 25  # To find the lowest thread at fault and count the others, or a race that explains it.
# The effort without progress after which the livelock detector first runs: if threads are polling, and if not.
FIRST_CHECK_IF_POLLING, FIRST_CHECK_IF_RUNNING = 1 << 17, 1 << 25
QUIET_ROUNDS, STALLS_BEFORE_WIDENING = 2, 1024


class _SeenEnough(Exception):
    """Ends a launch that has run on long enough after its first fault."""


class LaunchRunner:
    """Owns the decisions of a launch that native code leaves to Python."""

    def __init__(
        self, executable: Executable, machine: Machine, plugins: Sequence[Plugin], resident_limit: int
    ) -> None:
        self._executable, self._machine, self._plugins = executable, machine, plugins
        self._resident_limit = resident_limit
        self._faults, self._mismatches = ThreadFaults(machine), BarrierMismatches(machine)
        self._progress = Progress(machine.kernel.function.name, machine.launch.block_count)
        self._detector: LivelockDetector | None = None
        self._wave_limit = machine.launch.wave_limit
        self._effort = 0  # Thread instructions so far, plus a charge for Python's work.
        self._deadline = math.inf  # The effort at which a launch that has a fault is ended.
        self._changes = self._quiet_since = 0  # `launch.changes` when it last grew, and the effort then.
        self._quiet_rounds = self._last_check = 0  # Since then: rounds of polling, and the effort at the last check.
        self._stalls = self._call_steps = 0

    def run(self) -> None:
        machine, is_complete = self._machine, False
        try:
            self._set_detector(None)
            for plugin in self._plugins:
                plugin.start(machine)
            self._run_blocks()
            is_complete = True
        except MemoryError:
            raise too_large(machine.names.kernel) from None
        except KeyboardInterrupt as interrupt:
            self._say_where(interrupt)
            raise
        except (Fault, _SeenEnough) as fault:
            for plugin in self._plugins:
                plugin.on_abort(machine)
            if isinstance(fault, Conflict) and not isinstance(machine.held_fault, Conflict):
                raise self._mismatches.suspicion or fault from None
            if not (machine.launch.fault_count or machine.held_fault):  # Otherwise it is only a consequence.
                raise
        finally:
            self._progress.close()
            if PrintfOutput in machine.services:
                machine.services[PrintfOutput].close()
        if machine.held_fault and not self._is_race_from_bad_index:
            raise self._mismatches.suspicion or machine.held_fault
        if machine.launch.fault_count:
            raise self._faults.lowest(all_counted=is_complete)
        if self._mismatches.suspicion and not Exemption.DIFFERENT_BARRIERS.applies_under(self._plugins):
            raise self._mismatches.suspicion
        for plugin in self._plugins:
            plugin.finish(machine)

    @property
    def _is_race_from_bad_index(self) -> bool:
        """An index that makes some threads collide often takes others out of bounds, and that says more."""
        held, fault = self._machine.held_fault, self._machine.launch.fault
        if not isinstance(held, Race) or fault.kind != EventKind.BAD_ACCESS:
            return False
        return self._machine.kernel.locate(fault.pc).site in held.sites

    def _run_blocks(self) -> None:
        machine, launch, run = self._machine, self._machine.launch, self._machine.library[scheduler.run]
        fuel = min([FUEL, *(plugin.fuel for plugin in self._plugins)])
        while True:
            launch.fuel = fuel
            while (status := run(machine.address)) == SchedulerStatus.PAUSED:
                self._inspect()
            self._inspect()
            steps = fuel - ctypes.c_int64(launch.fuel).value
            if status == SchedulerStatus.DONE and launch.next_block == launch.block_count:
                self._executable.count_steps(steps)
                return
            self._account(steps)
            if status == SchedulerStatus.HELPERS:
                with np.errstate(all="ignore"):
                    self._run_helper()
            elif status == SchedulerStatus.RETIRING:
                self._retire()
            elif status == SchedulerStatus.DONE:  # The blocks that the livelock detector was following have ended.
                self._set_detector(None)
            elif status == SchedulerStatus.STALLED:
                self._resolve_stall()
            else:
                self._start_detector_if_quiet(FIRST_CHECK_IF_RUNNING)

    def _inspect(self) -> None:
        machine, launch = self._machine, self._machine.launch
        if launch.arena.is_exhausted:
            raise MemoryError
        for event in items_of(launch.events, LoggedEvent).tolist() if launch.events.length else ():
            self._mismatches.note(*event)
        for plugin in self._plugins:
            plugin.inspect(machine)
        launch.events.length = 0

    def _account(self, steps: int) -> None:
        """Counts the steps just run. It may then end the launch, optimize the kernel, or show progress."""
        machine, launch, executable = self._machine, self._machine.launch, self._executable
        self._effort += max(steps, 0) + EFFORT_OF_A_RETURN
        executable.count_steps(steps)
        if launch.preempted_steps >= LOOP_BUDGET:
            executable.expect_long_loops()
        if launch.changes != self._changes:
            self._changes, self._quiet_since = launch.changes, self._effort
            self._quiet_rounds = self._last_check = 0
        if launch.fault_count or machine.held_fault:
            more = FUEL if isinstance(machine.held_fault, Conflict) else EFFORT_AFTER_FAULT
            self._deadline = min(self._deadline, self._effort + more)
            if self._effort > self._deadline:
                raise _SeenEnough
        elif self._deadline != math.inf:  # The deferred fault has been waived.
            self._deadline = math.inf
        elif not executable.is_optimized and not self._detector:
            self._optimize_if_worthwhile()
        if (limit := SETTINGS.get().step_limit) is None:
            self._progress.show(launch.blocks_done, launch.warp_steps)
        elif launch.warp_steps + self._call_steps > limit:
            cure = "Check that each loop ends" + ", and print less" * (PrintfOutput in machine.services)
            raise SyncFault(errors.Deadlock, f"{STILL_RUNNING} {limit:,} steps", self._running(), f"{cure}.")

    def _optimize_if_worthwhile(self) -> None:
        launch, executable = self._machine.launch, self._executable
        left = self._effort * (launch.block_count - launch.next_block) // launch.next_block
        if not executable.is_worth_optimizing(0 if launch.has_helper_state else left):
            return
        if executable.optimize_in_background() or SETTINGS.get().is_in_program:
            self._machine.workspace.code[:] = executable.entry_points(is_optimized=True)

    def _run_helper(self) -> None:
        machine, waiting = self._machine, self._machine.workspace.waiting
        position, count = divmod(machine.call(scheduler.next_helper, waiting), 1 << 32)
        group = Group(machine, waiting[:count].copy(), position >> 1)
        self._effort += EFFORT_OF_A_HELPER * count
        if position % 2 == 0:  # The instruction has not begun: it needs a page.
            machine.heap.fill_pages(machine.lane_values("values", group.threads).view(np.int64))
            machine.move(group.threads, State.HELPER, State.READY)
            return
        machine.helper_calls += 1
        run, team, _ = self._executable.helper_at(group.pc)
        if machine.kernel.locate(group.pc).instruction.decoded.name == "call":
            self._progress.clear()
            self._call_steps += STEPS_OF_A_CALL + STEPS_OF_A_CALLER * count
        try:
            if team is Team.WARP and not self._has_whole_warps(group):
                return
            run(group)
        except LaneFault as fault:
            self._faults.end(group, fault, team.value)
        else:
            machine.move(group.threads, State.HELPER, State.READY)
        finally:
            self._inspect()

    def _has_whole_warps(self, group: Group) -> bool:
        if group.has_whole_warps:
            return True
        _, which, counts = np.unique(group.leaders(WARP_SIZE), return_inverse=True, return_counts=True)
        is_short = counts[which] < WARP_SIZE
        if self._machine.launch.fault_count:  # The lanes that have faulted take the rest of their warps with them.
            self._machine.move(group.threads[is_short], State.HELPER, State.EXITED)
            return False
        family = self._machine.kernel.locate(group.pc).instruction.family
        headline = f"runs `{family}` in only {counts[which][is_short][0]} of a warp's {WARP_SIZE} lanes"
        raise LaneFault.plain(is_short, errors.BadSync, headline, WHOLE_WARP)

    def _retire(self) -> None:
        launch = self._machine.launch
        phases = self._machine.workspace.blocks["phase"][: launch.used_slots].reshape(-1, launch.cluster_size)
        is_finished = np.repeat((phases == SlotState.FINISHED).all(axis=1), launch.cluster_size)
        for service in self._machine.running_services:
            service.retire(np.flatnonzero(is_finished))
        self._machine.workspace.blocks["phase"][: launch.used_slots][is_finished] = SlotState.FREE
        launch.finished = launch.lowest_free_slot = 0

    def _resolve_stall(self) -> None:
        """No thread is ready. Spinning ones get another round, and if that changes nothing more blocks start."""
        machine, launch = self._machine, self._machine.launch
        if launch.stuck_slot:
            raise deadlock.diagnose(machine, launch.stuck_slot - 1)
        warp_count = launch.used_slots * launch.warps_per_block
        is_spinning = machine.workspace.warps["lanes"][:warp_count, State.SPINNING].any()
        is_quiet = self._quiet_rounds >= QUIET_ROUNDS
        if (is_quiet or not is_spinning) and sum(service.wake_parked() for service in self._machine.running_services):
            return
        if not is_spinning:
            raise deadlock.diagnose(machine)
        for service in self._machine.running_services:
            service.on_polling_round()
        self._quiet_rounds, self._stalls = self._quiet_rounds + 1, self._stalls + 1
        # Threads may be counting their attempts in memory, so changes do not prove that they will get anywhere.
        is_waiting = (is_quiet and launch.changes == self._changes) or self._stalls % STALLS_BEFORE_WIDENING == 0
        if self._detector:
            self._run_detector(self._detector)
        elif is_waiting and self._has_blocks_to_start:
            self._widen_wave()
        elif is_quiet:  # Before then, a service may still have signals to deliver.
            self._start_detector_if_quiet(FIRST_CHECK_IF_POLLING)
        machine.call(scheduler.wake_spinning)

    @property
    def _has_blocks_to_start(self) -> bool:
        launch = self._machine.launch
        return launch.next_block < launch.block_count and self._wave_limit < self._resident_limit

    def _widen_wave(self) -> None:
        launch = self._machine.launch
        if self._wave_limit == launch.capacity:
            raise too_many_waiting(self._machine.names.kernel, 2 * launch.capacity, self._machine.workspace.block_bytes)
        self._wave_limit = launch.wave_limit = min(2 * self._wave_limit, launch.capacity)

    def _start_detector_if_quiet(self, first_check: int) -> None:
        quiet_effort = self._effort - self._quiet_since
        if not self._detector and quiet_effort >= max(first_check, 2 * self._last_check):
            self._last_check = quiet_effort
            self._set_detector(LivelockDetector(self._machine, min(max(quiet_effort >> 20, 48), 1024)))

    def _run_detector(self, detector: LivelockDetector) -> None:
        launch = self._machine.launch
        if not detector.observe():
            self._set_detector(None)
        elif detector.is_certain:
            fault = deadlock.diagnose(self._machine)
            if launch.next_block < launch.block_count and launch.resident >= self._resident_limit:
                fault.cure += f" Only {self._resident_limit} of the {launch.block_count} blocks fit on the GPU at once."  # type: ignore[attr-defined]
            raise fault

    def _set_detector(self, detector: LivelockDetector | None) -> None:
        """While a detector runs, no block starts, and code is unoptimized so that every change to memory counts."""
        launch, self._detector = self._machine.launch, detector
        launch.detects_livelock = detector is not None
        launch.loop_budget = 0 if detector else LOOP_BUDGET
        launch.wave_limit = 0 if detector else self._wave_limit
        is_optimized = (self._executable.is_optimized or self._executable.is_worth_optimizing(0)) and not detector
        self._machine.workspace.code[:] = self._executable.entry_points(is_optimized=is_optimized)

    def _running(self) -> list[Party]:
        """Returns where some thread is, if any is under way."""
        machine = self._machine
        for state in (State.SPINNING, State.HELPER, State.READY, State.BARRIER):
            threads = machine.threads_in(state)
            if len(threads := threads[machine.lane_values("resume_points", threads) != 0]):
                location = machine.kernel.locate(int(machine.lane_values("positions", threads[:1])[0]) >> 1)
                return [(machine.name_of(threads[0]), "is at", location.site)]
        return []

    def _say_where(self, interrupt: KeyboardInterrupt) -> None:
        launch, names = self._machine.launch, self._machine.names
        headline = f"{names.kernel} was stopped after {launch.blocks_done:,} of {launch.block_count:,} blocks"
        interrupt.args = ("\n  ".join([headline, *party_lines(names, self._running())]),)
