"""A `__global__` function, as Python calls it."""

import copy
import functools
import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self

from nbgpu.backend import Backend
from nbgpu.compiler import templates
from nbgpu.compiler.build import Entry
from nbgpu.compiler.options import cpp_text, runs_on
from nbgpu.errors import STOPS, ArgumentError, CompileError, entry_point, trim_traceback
from nbgpu.runtime import overloads
from nbgpu.runtime.arguments.arena import Upload
from nbgpu.runtime.arguments.packing import split_keywords
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.code import Code
from nbgpu.runtime.context import SESSION, DeviceContext, context
from nbgpu.runtime.devices import model_that_runs, simulator_like
from nbgpu.runtime.launch.fast_path import FastPath
from nbgpu.runtime.launch.fixed import fixed_launch
from nbgpu.runtime.launch.prepare import PreparedLaunch
from nbgpu.runtime.launch.shape import dimensions
from nbgpu.runtime.tensor_map import TensorMap
from nbgpu.wording import describe, with_cure

LaunchFunction = Callable[..., None]
# Each takes a kernel, its fault, and the arguments and keywords of the call.
FAULT_HOOKS: list[Callable[..., None]] = []


class KernelModule(Protocol):
    """What a kernel knows of its `Module`. Any plainer name for the code could hide a kernel's."""

    __nbgpu_code__: Code

    def variable(self, name: str, device: DeviceContext | None = None) -> DeviceBuffer: ...

    def __getitem__(self, name: str) -> "Kernel": ...


class Kernel(functools.partial[None]):
    # A `partial` hands its arguments to the launch function without leaving C. A `__call__` method would add a tenth
    # to the cost of a launch.

    launch_options: Mapping[str, Any] = types.MappingProxyType({})  # A tuned kernel has some.
    launch_functions: dict[tuple[Any, ...], LaunchFunction]  # By the arguments of `bind`.

    def __new__(cls, *_: Any, **__: Any) -> Self:
        kernel = super().__new__(cls, cls._first_call)
        kernel.invalidate()
        return kernel

    def __init__(self, module: KernelModule, name: str, template_arguments: tuple[str, ...] = ()) -> None:
        self.module, self.name, self.template_arguments = module, name, template_arguments
        self._instances: dict[object, Kernel] = {}

    @property
    def __doc__(self) -> str:  # type: ignore[override]
        build, entries = self.code.base(), self.entries(context().backend)
        declared = [] if entries and self.template_arguments else build.templates.get(self.name, [])[-1:]
        signatures = [item.text for item in declared] + [entry.signature for entry in entries]
        usage = f"From {build.source.label}. Launch it with {self.name}(..., grid_dim=, block_dim=)."
        return "\n".join([*signatures, "", usage])

    @property
    def source(self) -> str:
        """The text that it was compiled from."""
        return self.code.base().source.text

    @property
    def ptx(self) -> str:
        """The PTX of the program that holds it."""
        return self.entry().build.binary.program.text

    @property
    def registers(self) -> int:
        """Per thread."""
        return self.entry().resources.registers

    @property
    def shared_bytes(self) -> int:
        """Per block, not counting `extern __shared__`."""
        return self.entry().resources.shared_bytes

    @property
    def local_bytes(self) -> int:
        """Per thread: the arrays and spills that did not fit in registers."""
        return self.entry().resources.local_bytes

    @entry_point
    def occupancy(self, block_dim: Any, shared_mem_bytes: int = 0) -> float:
        """Returns the fraction of an SM's warps that such blocks keep in use, on the session's device."""
        threads, entry = math.prod(dimensions(self.name, "block_dim", block_dim)), self.entry()
        if threads > (entry.function.most_threads or threads):
            return 0.0  # Its `__launch_bounds__` allow no such block.
        return context().info.occupancy(
            threads_per_block=threads,
            registers_per_thread=entry.resources.registers,
            shared_mem_bytes=entry.resources.shared_bytes + shared_mem_bytes,
            barriers=entry.resources.barriers,
        )

    @entry_point
    def simulate(self, /, *args: Any, **named: Any) -> None:
        """Makes the same launch on the simulator, with all its checks. It takes buffers on any device."""
        home, check = self.home(), "strict" if context().check == "strict" else "always"
        self.launch_function(simulator_like(home.info), check, home)(*args, **named)

    def __getitem__(self, arguments: Any) -> "Kernel":
        """Gives a template its arguments: all of them, or the first few if the launch determines the rest."""
        try:  # The types count, since 1, 1.0 and True are equal but are spelled differently.
            key = (arguments, *map(type, arguments)) if type(arguments) is tuple else (arguments, type(arguments))
            return self._instances[key]
        except (KeyError, TypeError):
            pass
        try:
            given = arguments if isinstance(arguments, tuple) else (arguments,)
            instance = self._instances[key] = self._instance(given)
        except STOPS as error:
            trim_traceback(error)
            raise
        return instance

    def __get__(self, *_: Any) -> Self:
        """As an attribute of a class, it must not turn into a method."""
        return self

    __iter__ = None  # Or Python would try `kernel[0]`, `kernel[1]` and so on.

    def __repr__(self) -> str:
        return f"<kernel {self.spelling}>"

    def __reduce__(self) -> tuple[type["Kernel"], tuple[Any, ...]]:
        return Kernel, (self.module, self.name, self.template_arguments)

    # The rest is for nbgpu's own tools.

    @property
    def code(self) -> Code:
        return self.module.__nbgpu_code__

    @property
    def spelling(self) -> str:
        """Its name, with the template arguments that it has been given."""
        return templates.spell(self.name, self.template_arguments)

    @property
    def is_template(self) -> bool:
        return self.code.is_template(self.name)

    def afresh(self) -> "Kernel":
        """Returns a copy whose module's variables have their initial values."""
        code = self.code.sibling(self.code.origin)
        return copy.deepcopy(self, {id(self.code): code})

    def home(self) -> Backend:
        """Returns the session's device or, if that cannot run this code, a simulator that can."""
        home, target = context().backend, self.code.target
        if target and not runs_on(target, home.info.compute) and (model := model_that_runs(target)):
            return simulator_like(model)
        return home

    def entries(self, backend: Backend) -> list[Entry]:
        """Returns the compiled kernels that go by this name and these template arguments."""
        if not self.template_arguments:
            build = self.code.base(backend)
            entries = build.by_name.get(self.name) or list(filter(None, [build.entries.get(self.name)]))
            if not entries and not self.is_template:
                raise CompileError(f"{self.name} is no longer defined, now that a header has changed")
            return entries
        try:
            arch = self.code.architecture(backend)
            build = self.code.build(arch, templates.explicit(self.name, self.template_arguments))
        except CompileError as error:
            if templates.is_undetermined(error):
                return []
            raise
        return [build.entries[build.symbol]]

    @entry_point
    def entry(self) -> Entry:
        """Returns the one compiled kernel that it stands for, on the session's device."""
        entries = self.entries(context().backend)
        if not entries and not self.template_arguments:  # `name<>` is an instance, if every argument has a default.
            entries = Kernel(self.module, self.name, ("",)).entries(context().backend)
        if len(entries) != 1:
            for_template = f"give all its arguments, as in {self.name}[np.float32]"
            cure = "give the overloads different names" if entries else for_template
            raise ArgumentError(f"{self.name} stands for more than one kernel: {cure}")
        return entries[0]

    def entry_for(self, backend: Backend, args: Sequence[Any], named: Mapping[str, Any]) -> Entry:
        """Returns the code that a launch with these arguments runs."""
        return self._only_entry(backend) or overloads.choose(
            self.code, backend, self.name, self.template_arguments, args, split_keywords(named)[1]
        )

    def specialize(
        self, args: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple["Kernel", tuple[Any, ...], dict[str, Any]]:
        """Returns the plain kernel and the arguments that a call comes down to."""
        return self, tuple(args), {**self.launch_options, **named}

    def prepare(
        self,
        backend: Backend,
        args: Sequence[Any],
        named: Mapping[str, Any],
        check: str,
        *,
        home: Backend | None = None,
        upload: Upload | None = None,
    ) -> PreparedLaunch:
        """Makes a launch ready, as a call does. With a `home`, it works on copies of that device's memory."""
        kernel, args, named = self.specialize(args, named)
        loaded = kernel.code.load(backend, kernel.entry_for(backend, args, named), home)
        return PreparedLaunch(loaded, args, named, check, upload)

    def bind(self, backend: Backend, check: str, home: Backend | None = None) -> LaunchFunction:
        """Returns a new function that launches it on one device. `check` is the default."""
        module, code, name, given = self.module, self.code, self.name, self.template_arguments

        def on_fault(*fault_and_call: Any) -> None:
            for hook in FAULT_HOOKS:
                hook(Kernel(module, name, given), *fault_and_call)

        load = functools.cache(lambda entry: code.load(backend, entry, home))
        if entry := self._only_entry(backend):
            loaded = load(entry)
            launch = FastPath(lambda *_: loaded, None, check, on_fault).launch
        else:
            choose = overloads.chooser(code, backend, name, given)
            conditions = functools.partial(overloads.conditions, code.is_template(name))
            launch = FastPath(lambda *call: load(choose(*call)), conditions, check, on_fault).launch
        return functools.partial(launch, **self.launch_options) if self.launch_options else launch

    def fix(
        self, device: DeviceContext, check: str, trailing: Sequence[Any], maps: Mapping[int, TensorMap], **options: Any
    ) -> LaunchFunction:
        """Returns a function of the leading arguments alone: see `fixed_launch`."""
        (entry,) = self.entries(device.backend)
        return fixed_launch(self.code.load(device.backend, entry), check, trailing, maps, options)

    def launch_function(self, *binding: Any) -> LaunchFunction:
        """Like `bind`, but keeps the function until the session changes."""
        if binding not in self.launch_functions:
            SESSION.watch(self)
            self.launch_functions[binding] = self.bind(*binding)
        return self.launch_functions[binding]

    def invalidate(self) -> None:
        self.launch_functions = {}
        self._point_to(self._first_call)

    def _instance(self, arguments: tuple[Any, ...]) -> "Kernel":
        cure = f"Launch it as {self.name}(..., grid_dim=blocks, block_dim=threads_per_block)."
        if any(isinstance(item, tuple) for item in arguments):  # Numba's way to launch.
            raise ArgumentError(f"{self.name}: brackets take a template's arguments, not a launch's shape\n  {cure}")
        given = self.template_arguments + tuple(map(cpp_text, arguments))
        if given not in self._instances:
            if not self.is_template:
                raise ArgumentError(f"{self.name} is not a template, so it takes no brackets\n  {cure}")
            instance = Kernel(self.module, self.name, given)
            instance.entries(context().backend)  # An error belongs to this line, not to a later launch.
            self._instances[given] = instance
        return self._instances[given]

    def _only_entry(self, backend: Backend) -> Entry | None:
        entries = self.entries(backend)
        is_settled = len(entries) == 1 and (self.template_arguments or not self.is_template)
        return entries[0] if is_settled else None

    def _point_to(self, launch: LaunchFunction) -> None:
        super().__setstate__((launch, (), {}, vars(self)))  # type: ignore[misc]

    @entry_point
    def _first_call(self, /, *args: Any, **named: Any) -> None:
        launch = self.launch_function(*context().launch_key)
        self._point_to(launch)
        launch(*args, **named)


def require_kernel(tool: str, value: object, cure: str = "") -> None:
    if type(value).__module__.startswith(("triton.", "numba.")):
        cure = "Make it one with nbgpu.wrap."
    if not isinstance(value, Kernel):
        raise ArgumentError(with_cure(f"{tool} needs a kernel, but got {describe(value)}", cure))


def launch_given_to(
    tool: str, subject: Any, args: Sequence[Any], named: Mapping[str, Any]
) -> tuple[Kernel, tuple[Any, ...], dict[str, Any]]:
    """Returns the kernel, and its arguments together with any that a `functools.partial` or a tuned kernel brings."""
    if isinstance(subject, functools.partial) and not isinstance(subject, Kernel):
        return launch_given_to(tool, subject.func, (*subject.args, *args), {**subject.keywords, **named})
    require_kernel(tool, subject, f"Call it as {tool}(kernel, ..., grid_dim=blocks, block_dim=threads_per_block).")
    return subject.specialize(args, named)
