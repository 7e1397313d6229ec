"""A module's `__device__` and `__constant__` variables: one of each on a device, whose values travel between devices.

Each template instance is a program of its own. The first program to be loaded with a variable owns its memory, and the
later ones are linked to that memory.
"""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nbgpu.backend import Backend, Image, Memory
from nbgpu.compiler.build import LIBRARY_NAMESPACES, Build
from nbgpu.compiler.cpp_types import component_of, dtype_of
from nbgpu.compiler.mangling import demangle
from nbgpu.dtypes import DType
from nbgpu.errors import DeviceError, warn
from nbgpu.ptx.opcode import type_bytes
from nbgpu.ptx.program import Program
from nbgpu.ptx.syntax import Variable
from nbgpu.ptx.variables import initial_values
from nbgpu.runtime.arguments.device_copies import DeviceCopy, holder_of
from nbgpu.runtime.arguments.elements import pointers_in

Key = tuple[str, int]  # A variable's symbol and size.


class Reference(NamedTuple):
    """An address within a variable's value, in terms that hold on any device."""

    offset: int
    target: str  # The symbol of a variable; or of the function or the string that the initializer points to.
    target_offset: int = 0


class Value(NamedTuple):
    """What a variable holds, in a form that can be written to any device."""

    content: bytes  # With zeros in place of the references.
    references: tuple[Reference, ...] = ()


Values = Mapping[Key, Value]


class LoadedVariable(NamedTuple):
    """A variable, and the loaded program that owns its memory."""

    variable: Variable
    build: Build
    image: Image

    @property
    def memory(self) -> Memory:
        return self.image.variable(self.variable.name)

    @property
    def pointers(self) -> list[int]:
        """The offsets that may hold an address."""
        if self.variable.alignment < 8:  # Finding the type costs a compilation.
            return []
        kind = self.build.variable_type(self.variable)
        typed = (offset for offset, *_ in pointers_in(kind)) if kind else ()
        return sorted({*typed, *(item.offset for item in _initial_value(self.variable).references)})


class DeviceVariables:
    """The variables on one device."""

    def __init__(self, backend: Backend, values: Values) -> None:
        self._backend = backend
        self._definitions: dict[str, LoadedVariable] = {}
        self._waiting = dict(values)  # For variables that no loaded program has yet.
        self._hashes: dict[str, int] = {}  # Of each value when it was last moved here or away, to detect later writes.
        # For each variable, the addresses of the functions and strings in its initializer.
        self._fixed: dict[str, dict[Reference, int]] = {}

    def load(self, build: Build) -> Image:
        variables = module_variables(build.binary.program)
        existing = {name for name, variable in variables.items() if self._has(variable)}
        # Linking takes another assembly, so it leaves out what nothing uses, such as a folded `constexpr`.
        linked = [name for name in existing if _is_used(build, name) and not _is_copied(build, variables[name])]
        image = self._backend.load(build.binary, {name: self._definitions[name].memory for name in linked})
        new = [LoadedVariable(variable, build, image) for name, variable in variables.items() if name not in existing]
        self._definitions |= {item.variable.name: item for item in new}
        for definition in new:
            self._note_fixed_addresses(definition)
            if value := self._waiting.pop(_key(definition.variable), None):
                self._write(definition, value)
        return image

    def memory(self, variable: Variable, image: Image) -> Memory:
        return self._definitions[variable.name].memory if self._has(variable) else image.variable(variable.name)

    def copies_for(self, symbol: str, build: Build, backend: Backend, image: Image) -> list[DeviceCopy]:
        """Returns the variables that a kernel in `image`, on `backend`, has only copies of."""
        program = build.binary.program
        variables = module_variables(program)
        names = sorted(variables.keys() & program.reachable(symbol)) if variables else []
        definitions = self._definitions
        if backend is self._backend:
            return [
                DeviceCopy(backend, definitions[name].memory, backend, image.variable(name), is_written=False)
                for name in names
                if definitions[name].image is not image and _is_copied(build, variables[name])
            ]
        if any(definitions[name].pointers for name in names):
            names = sorted(variables)  # A pointer may lead to any of the others.
        copies = []
        for name in names:
            item = definitions[name]
            is_written = item.variable.space == "global"
            original, copy = item.memory, image.variable(name)
            copies.append(DeviceCopy(self._backend, original, backend, copy, is_written, item.pointers))
        return copies

    def values(self) -> Values:
        """Returns the values that differ from their initial values."""
        return self._changed(self._read_all())

    def leave(self) -> Values:
        """The session moves to another device. Returns the values to take there."""
        current = self._read_all()
        self._hashes = {name: hash(value) for name, value in current.items()}
        return self._changed(current)

    def arrive(self, values: Values) -> None:
        """The session moves here. A variable that was written here meanwhile keeps what it holds."""
        self._waiting = dict(values)
        for name, current in self._read_all().items():
            variable = self._definitions[name].variable
            initial = _initial_value(variable)
            value = self._waiting.pop(_key(variable), initial)
            if current != value and hash(current) == self._hashes.get(name, hash(initial)):
                self._write(self._definitions[name], value)

    def _has(self, variable: Variable) -> bool:
        """An edit to a header may have changed a variable's size or initializer. It is then a new one."""
        known = self._definitions[variable.name].variable if variable.name in self._definitions else None
        return known is not None and (_key(known), known.initializer) == (_key(variable), variable.initializer)

    def _note_fixed_addresses(self, definition: LoadedVariable) -> None:
        variable = definition.variable
        references = _initial_value(variable).references if variable.alignment >= 8 else ()
        fixed = self._fixed[variable.name] = {}
        for reference in (item for item in references if item.target not in self._definitions):
            self._backend.download(word := np.empty(8, np.uint8), definition.memory.view(reference.offset, 8))
            fixed[reference] = int(word.view(np.uint64)[0])

    def _changed(self, current: Mapping[str, Value]) -> Values:
        variables = {name: self._definitions[name].variable for name in current}
        changed = {
            _key(item): current[name] for name, item in variables.items() if current[name] != _initial_value(item)
        }
        return self._waiting | changed

    def _read_all(self) -> dict[str, Value]:
        if self._definitions:
            self._backend.synchronize()  # A kernel on another library's stream may be writing them.
        return {name: self._read(definition) for name, definition in self._definitions.items()}

    def _read(self, definition: LoadedVariable) -> Value:
        self._backend.download(content := np.empty(definition.variable.size_bytes, np.uint8), definition.memory)
        pointers = definition.pointers if content.any() else []
        names, references = list(self._definitions), []
        memories = [self._definitions[name].memory for name in names] if pointers else []
        fixed = {(item.offset, address): item for item, address in self._fixed[definition.variable.name].items()}
        for offset in pointers:
            address = int.from_bytes(content[offset : offset + 8].tobytes(), "little")
            if (index := holder_of(address, memories)) is not None:
                references.append(Reference(offset, names[index], address - memories[index].address))
            elif (offset, address) in fixed:
                references.append(fixed[offset, address])
            else:
                continue
            content[offset : offset + 8] = 0
        return Value(content.tobytes(), tuple(references))

    def _write(self, definition: LoadedVariable, value: Value) -> None:
        content, memory = np.frombuffer(value.content, np.uint8).copy(), definition.memory
        for reference in value.references:
            offset, target, target_offset = reference
            if target in self._definitions:
                address = self._definitions[target].memory.address + target_offset
            else:
                address = self._fixed[definition.variable.name].get(reference, 0)
            content[offset : offset + 8].view(np.uint64)[0] = address
        self._backend.upload(memory, content)
        self._hashes[definition.variable.name] = hash(value)


class ModuleVariables:
    """The variables on every device. Their values follow the session from one device to the next."""

    def __init__(self, values: Values) -> None:
        """Each device starts with `values`, and the initializers' for the rest."""
        self._first_values = values
        self._devices: dict[Backend, DeviceVariables] = {}
        self._home: Backend | None = None  # The session's device, when the module was last used on it.

    def on(self, backend: Backend, is_sessions: bool = False) -> DeviceVariables:
        if backend not in self._devices:
            self._devices[backend] = DeviceVariables(backend, self._first_values)
        if is_sessions and backend is not self._home:
            if self._home is not None:
                self._devices[backend].arrive(self._leave(self._home))
            self._home = backend
        return self._devices[backend]

    def values(self) -> Values:
        """Returns what differs from the initializers, on the session's device or else on the first that was used."""
        backend = self._home or next(iter(self._devices), None)
        return self._first_values if backend is None else self._devices[backend].values()

    def _leave(self, backend: Backend) -> Values:
        try:
            return self._devices[backend].leave()
        except DeviceError:  # Moving to the simulator is the way on from a GPU whose context has ended.
            warn(RuntimeWarning(f"{backend.spec} no longer answers, so this module's variables start afresh"))
            return self._first_values


@functools.lru_cache(maxsize=256)
def module_variables(program: Program) -> dict[str, Variable]:
    """Leaves out the compiler's and the libraries' own, and tables of functions that nothing assigns to: each program
    must call its own copies of those functions."""

    def is_function_table(name: str) -> bool:
        store = rf"\bst\.[\w.]+\s+\[{re.escape(name)}\b"
        return bool(program.reachable(name) & program.functions.keys()) and not re.search(store, program.text)

    return {
        name: variable
        for name, variable in program.variables.items()
        if variable.space in ("global", "const")
        and not demangle(name).startswith(("$", "__", "gpu::", *LIBRARY_NAMESPACES))
        and not is_function_table(name)
    }


def variable_layout(build: Build, symbol: str) -> tuple[tuple[int, ...], DType]:
    """Returns a variable's shape and type, as a buffer has them."""
    variable = build.binary.program.variables[symbol]
    kind = build.variable_type(variable)
    if kind is None or kind.size_bytes != variable.size_bytes:
        size = min(type_bytes(variable.type) or 1, 8)
        letter = {"f": "f", "s": "i"}.get(variable.type[0], "u")
        return (variable.size_bytes // size,) * variable.is_array, np.dtype(f"{letter}{size}")
    dtype = dtype_of(kind)
    fields = dtype.base.names
    if fields and fields == tuple("xyzw"[: len(fields)]) and (component := component_of(kind)):
        return (*dtype.shape, len(fields)), component.dtype  # As `float4*` takes floats.
    return dtype.shape, dtype.base


def _key(variable: Variable) -> Key:
    return variable.name, variable.size_bytes


def _is_used(build: Build, symbol: str) -> bool:
    program = build.binary.program
    is_in_code = any(symbol in item.mentions for item in program.functions.values())
    return is_in_code or any(symbol in item.initializer for item in program.variables.values())


def _is_copied(build: Build, variable: Variable) -> bool:
    """Only a program's own constants go through the constant cache. No kernel writes one, so a copy that is refreshed
    at each launch serves as well, unless its address is taken."""
    return variable.space == "const" and "cvta.const" not in build.binary.program.text


def _initial_value(variable: Variable) -> Value:
    width, content, references = type_bytes(variable.type) or 1, bytearray(), []
    for value in initial_values(variable):
        if not isinstance(value, int) and not value[1]:  # The first byte of an address.
            references.append(Reference(len(content), value[0].name, value[0].offset))
        content += (value % (1 << 8 * width) if isinstance(value, int) else 0).to_bytes(width, "little")
    return Value(bytes(content.ljust(variable.size_bytes, b"\0")[: variable.size_bytes]), tuple(references))
