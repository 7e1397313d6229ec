"""Makes the simulator launch as a GPU does: by the same policy, through the same guarded text, with the same notes.

The simulator's own checks stay on, so an access that a guard lets through, or that loses its guard too soon, is seen.
"""

import functools
import struct

import numpy as np

import nbgpu
from nbgpu.backend import RecordLayout
from nbgpu.compiler.assembler import Binary
from nbgpu.faults import Extent
from nbgpu.guarding.copies import GuardedCopy, assemble_like, survey_of
from nbgpu.guarding.library import OUTPUT
from nbgpu.guarding.log import LaunchLog
from nbgpu.guarding.output import text_of
from nbgpu.guarding.policy import GuardedPlan, LaunchHistory, Loaded
from nbgpu.guarding.reports import Reports
from nbgpu.ptx import relocation
from nbgpu.ptx.guards.layout import FUNCTIONS, HOST, NOTE_COUNT, NOTE_WORDS, NOTES, Host

__name__ = "nbgpu.simulated_guards"  # A report looks past the package's frames for the line that launched.


class Slipped(AssertionError):
    """The simulator found a fault that no guard did."""


class SimulatedGuards:
    """`launches` gains "first", "repeat" or "plain" for each launch, and `waits` the count of those that waited."""

    def __init__(self, device, monkeypatch):
        self.device, self.launches, self.waits = device, [], 0
        self._kept = []
        self.reports, self.attention = Reports(lambda address: Extent("nowhere")), np.zeros(1, np.uint64).data
        sizes = {NOTES: 8 * NOTE_COUNT * NOTE_WORDS, HOST: 8 * len(Host), OUTPUT: 1 << 16}
        self.variables = {name: self._holding(bytes(size)) for name, size in sizes.items()}
        self._load, self._download = device.load, device.download
        monkeypatch.setattr(device, "attention", self.attention, raising=False)
        monkeypatch.setattr(device, "load", lambda binary, variables=None: Image(self, binary, variables))
        monkeypatch.setattr(device, "synchronize", lambda stream=None: self.report())
        monkeypatch.setattr(device, "download", lambda *args, **named: (self.report(), self._download(*args, **named)))

    def load(self, binary, variables=None):
        return self._load(binary, variables)

    def load_copy(self, plain, binary, survey, names_for, is_repeat):
        copy = GuardedCopy(survey, is_repeat)
        own = {name: plain.variable(name) for name in copy.layout.borrowed if name != FUNCTIONS}
        functions = self._holding(np.array([*map(plain.address_of, binary.program.address_taken)], np.uint64).tobytes())
        self._kept.append(functions)
        variables = {**own, **self.variables, FUNCTIONS: functions}
        text, symbols = relocation.relocate(copy.program, variables)
        image = self.load(Binary.of(assemble_like(binary, [survey.kernel.name], self.device.info, text)))
        if copy.looks_up or survey.is_recursive:  # These assemble, but need a GPU's own addresses to run.
            raise NotImplementedError
        table = struct.pack(f"<{len(symbols)}Q", *(variables[name].address for name in symbols))
        self.device.upload(image.variable(relocation.TABLE), np.frombuffer(table, np.uint8))
        layout, addresses = (
            RecordLayout(survey.kernel, survey.bounded),
            {name: item.address for name, item in own.items()},
        )
        log = LaunchLog(list(copy.layout.sites), layout, addresses, names_for)
        launcher = image.launcher(survey.kernel.name, functools.partial(_waiving, names_for))
        return Loaded(launcher, log, self.reports.register(log), copy.prints, False)

    def notice(self):
        self.attention[0] |= int(self._read(HOST)[Host.ATTENTION])

    def report(self, has_waited=True):
        if not self.attention[0]:
            return
        self.attention[0], notes, output = 0, self._read(NOTES), self._read(OUTPUT)
        for memory in self.variables.values():
            self.device.fill(memory, 0)
        print(text_of(output[3:].tobytes()[: output[0]]), end="")
        self.reports.read(notes.reshape(NOTE_COUNT, NOTE_WORDS).tolist())
        self.reports.raise_pending(has_waited)

    def _holding(self, content):
        memory = self.device.allocate(len(content))
        self.device.upload(memory, np.frombuffer(content, np.uint8))
        return memory

    def _read(self, name):
        content = np.empty(self.variables[name].size_bytes, np.uint8)
        self._download(content, self.variables[name])
        return content.view(np.uint64)


def _waiving(names_for, arguments):
    names = names_for(arguments)
    names.waives = lambda site, check: check == "race"  # The guarded text has no lines to find `race: ok` on.
    names.unoptimized = lambda: None  # A GPU runs no such build.
    return names


class Image:
    def __init__(self, guards, binary, variables):
        self.guards, self.binary, self.plain = guards, binary, guards.load(binary, variables)
        self.variable = self.plain.variable

    def launcher(self, symbol, names_for):
        return Launcher(self, symbol, names_for)


class Launcher:
    def __init__(self, image, symbol, names_for):
        self._image, self._symbol, self._names_for, self._histories = image, symbol, names_for, {}
        self._plain = image.plain.launcher(symbol, names_for)

    def plan(self, bounded, shape, check):
        image, key = self._image, tuple(bounded)
        if key not in self._histories:
            survey = survey_of(image.binary, self._symbol, key, self._names_for)
            load = functools.partial(image.guards.load_copy, image.plain, image.binary, survey, self._names_for)
            self._histories[key] = LaunchHistory(survey, load)
        try:
            assert self._histories[key].first
        except NotImplementedError:
            return self._plain.plan(bounded, shape, check)
        return Plan(image.guards, self._histories[key], self._plain, shape, check)


class Plan(GuardedPlan):
    def __init__(self, guards, history, plain, shape, check):
        super().__init__(history, guards.reports, guards.attention, shape, check)
        self._guards, self._plain = guards, plain

    def _bind(self, function):
        return functools.partial(self._go, function)

    def _go(self, function):
        is_first = function is self._history.first.function
        self._guards.launches.append("first" if is_first else "repeat" if function else "plain")
        if function:
            self._simulate(function, bytes(self.record[: self.shape_offset]))
            self._guards.notice()
        else:
            self._simulate(self._plain, self.read(self.record)[1])

    def _run(self, copy, stream):
        self._guards.waits += 1
        self._start(copy.function)

    def _report(self, stream, has_waited):
        self._guards.report(has_waited)

    def _mark(self, stream):
        return self._guards.device.create_event()

    def _is_capturing(self, stream):
        return False

    _retry = _note_captured = _prepare_lookups = None  # The simulator has no use for them.

    def _simulate(self, launcher, arguments):
        shape, _, sizes = self.read(self.record)
        plan = launcher.plan(sorted(sizes), shape, "auto")
        plan.fill(shape, arguments, sizes, 0)
        try:
            plan.launch()
        except nbgpu.KernelFault as fault:
            raise Slipped(str(fault)) from None
