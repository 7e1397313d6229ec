"""A module's code: compiled for each architecture and template instance that is asked for, and loaded on first use."""

import threading

from nbgpu.backend import Backend, Image, Memory
from nbgpu.compiler import templates
from nbgpu.compiler.assembler import assemble
from nbgpu.compiler.build import Build, CppBuild, Entry
from nbgpu.compiler.nvrtc import Instantiation
from nbgpu.compiler.options import require_compiler_for, runs_on
from nbgpu.compiler.source import Source
from nbgpu.compiler.unit import Unit, snapshot
from nbgpu.errors import CompileError, CompileWarning, LaunchError, warn
from nbgpu.ptx.program import parse
from nbgpu.ptx.syntax import Variable
from nbgpu.runtime.context import SESSION, context
from nbgpu.runtime.devices import model_that_runs
from nbgpu.runtime.launch.prepare import LoadedKernel
from nbgpu.runtime.variables import DeviceVariables, ModuleVariables, Values, module_variables

HEADER_CELLS: dict[str, Source] = {}


def define_header(name: str, source: Source) -> None:
    """Makes `source` includable. Code that included an earlier version is compiled again when it is next used."""
    HEADER_CELLS[name] = source
    SESSION.invalidate()


class Code:
    """One module's source. It owns the builds, their loaded images and the variables."""

    def __init__(self, origin: Unit | str, values: Values | None = None) -> None:
        """`origin` is C++, or the text of PTX. The variables start with `values`, or else their initializers."""
        self._origin, self._header_cells = origin, dict(HEADER_CELLS)
        self._lock = threading.RLock()
        self._builds: dict[tuple[str, Instantiation], Build] = {}
        self._images: dict[tuple[Backend, Build], Image] = {}
        self._kernels: dict[tuple[Backend, Entry, Backend | None], LoadedKernel] = {}
        self._probed: dict[tuple[Build, str], bool] = {}
        self._variables = ModuleVariables(values or {})
        self._shown: set[str] = set()
        self.target = parse(origin).target if isinstance(origin, str) else origin.options.arch

    def __reduce__(self) -> tuple[type["Code"], tuple[Unit | str, Values]]:
        return Code, (self.origin, self.values())

    @property
    def origin(self) -> Unit | str:
        with self._lock:
            unit, seen = self._origin, self._header_cells
            edited = {name for name, source in HEADER_CELLS.items() if source is not seen.get(name)}
            if isinstance(unit, Unit) and edited:
                if edited & unit.wanted:
                    self._origin = snapshot(unit.source, unit.options, HEADER_CELLS)
                    for made in (self._builds, self._images, self._kernels):
                        made.clear()
                self._header_cells = dict(HEADER_CELLS)
            return self._origin

    def values(self) -> Values:
        """Returns what the variables hold, where that differs from their initializers."""
        with self._lock:
            return self._variables.values()

    def sibling(self, origin: Unit | str, values: Values | None = None) -> "Code":
        """Returns code with variables of its own, which repeats none of this one's warnings."""
        code = Code(origin, values)
        code._shown = self._shown
        return code

    def architecture(self, backend: Backend) -> str:
        """Code that the device cannot run can still be compiled and looked at."""
        compute = backend.info.compute
        return self.target if self.target and not runs_on(self.target, compute) else backend.info.target()

    def build(self, arch: str, request: Instantiation = Instantiation()) -> Build:  # noqa: B008
        with self._lock:
            origin = self.origin
            if (arch, request) not in self._builds:
                require_compiler_for(arch)
                build = Build(assemble(origin, arch)) if isinstance(origin, str) else CppBuild(origin, arch, request)
                self._builds[arch, request] = build
                for text in build.warnings:
                    if text not in self._shown:
                        self._shown.add(text)
                        warn(CompileWarning(text))
            return self._builds[arch, request]

    def base(self, backend: Backend | None = None) -> Build:
        """Returns the program with no instances added, for a device or else the session's."""
        return self.build(self.architecture(backend or context().backend))

    def is_template(self, name: str) -> bool:
        build = self.base()
        if name in build.templates:
            return True
        if not build.may_hide_templates or not str(name).replace("::", "").isidentifier():
            return False
        if (build, name) not in self._probed:  # Only the compiler knows what a macro declared.
            try:
                self.build(self.architecture(context().backend), templates.explicit(name, ()))
                self._probed[build, name] = False
            except CompileError as error:
                self._probed[build, name] = templates.is_undetermined(error) and "template" in str(error)
        return self._probed[build, name]

    def load(self, backend: Backend, entry: Entry, home: Backend | None = None) -> LoadedKernel:
        """With a `home`, the kernel works on copies of that device's variables, and of any device's buffers."""
        with self._lock:
            variables = self._variables_on(home or backend)
            if (backend, entry, home) not in self._kernels:
                image = self._image(backend, entry.build)
                if home and module_variables(entry.build.binary.program):
                    self._image(home, entry.build)
                copies = variables.copies_for(entry.symbol, entry.build, backend, image)
                self._kernels[backend, entry, home] = LoadedKernel(entry, backend, image, copies, home is not None)
            return self._kernels[backend, entry, home]

    def variable(self, backend: Backend, build: Build, variable: Variable) -> Memory:
        with self._lock:
            return self._variables_on(backend).memory(variable, self._image(backend, build))

    def _variables_on(self, backend: Backend) -> DeviceVariables:
        return self._variables.on(backend, SESSION.is_on(backend))

    def _image(self, backend: Backend, build: Build) -> Image:
        if self.target and not runs_on(self.target, backend.info.compute):
            model = model_that_runs(self.target)
            other_cure = f", or pick such a device: `%gpu_device sim:{model.arch_name}`" if model else ""
            raise LaunchError(
                f"this code is compiled for {self.target}, which the {backend.info.name} "
                f"({backend.info.arch_name}) cannot run\n  Compile it with no architecture given{other_cure}."
            )
        if (backend, build) not in self._images:
            self._images[backend, build] = self._variables.on(backend).load(build)
        return self._images[backend, build]
