"""Compiles a module with llvmlite, keeps the result on disk, and loads it."""

import concurrent.futures
import ctypes
import functools
import hashlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import llvmlite
import llvmlite.binding as llvm

from nbgpu.compiler import cache
from nbgpu.host import ThreadPool
from nbgpu.native import c_library
from nbgpu.native.functions import Function
from nbgpu.native.module import IrModule

# What writes the IR. A change in any of these files makes the cache miss.
SOURCE_FOLDERS = (
    *("native", "simulator", "ptx"),
    *("measure/profiling", "measure/estimating", "measure/debugging/instrumentation"),
)
SOURCE_FILES = ("sizes.py",)
_LOCK = threading.RLock()
_BUILDS = weakref.WeakSet[concurrent.futures.Future[Any]]()
Arguments = ParamSpec("Arguments")
Made = TypeVar("Made")

if hasattr(os, "register_at_fork"):  # A child has no thread to finish a build, or to release LLVM's locks.
    os.register_at_fork(before=lambda: concurrent.futures.wait(_BUILDS))


class LoadedCode:
    """Owns the machine code of one module."""

    def __init__(self, object_file: bytes) -> None:
        with _LOCK:
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(is_optimized=False))
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
            self._engine.finalize_object()
        self._callables: dict[Function[Any], Callable[..., Any]] = {}

    def address_of(self, name: str) -> int:
        return self._engine.get_function_address(name)

    def __getitem__(self, function: Function[Any]) -> Callable[..., Any]:
        """Returns an exported function, for Python to call. Other Python threads go on while it runs."""
        if function not in self._callables:
            result = function.result and function.result.ctype
            prototype = ctypes.CFUNCTYPE(result, *(kind.ctype for kind in function.parameters))
            self._callables[function] = prototype(self.address_of(function.name))
        return self._callables[function]

    def publish(self, functions: Iterable[Function[Any]], prefix: str) -> dict[str, str]:
        """Lets other modules call some functions, and returns their `imports`. The code must outlive them."""
        imports = {function.name: f"{prefix}.{function.name}" for function in functions}
        for name, symbol in imports.items():
            llvm.add_symbol(symbol, self.address_of(name))
        return imports


def once(make: Callable[Arguments, Made]) -> Callable[Arguments, Made]:
    """Like `functools.cache`, which may let two threads each make some code, and free one's while that runs."""
    remembered, lock = functools.cache(make), threading.Lock()

    @functools.wraps(make)
    def made(*args: Arguments.args, **named: Arguments.kwargs) -> Made:
        with lock:
            return remembered(*args, **named)  # type: ignore[arg-type]

    return made


def cached(key: object) -> LoadedCode | None:
    parts = cache.load_parts(_cache_key(key))
    return LoadedCode(parts[0]) if parts else None


def build(key: object, write: Callable[[], IrModule], *, is_optimized: bool) -> LoadedCode:
    """`key` must tell apart all the modules that `write` can give."""
    if code := cached(key):
        return code
    if not is_optimized:
        return LoadedCode(_compile(key, write().text, is_optimized))
    return start_optimizing(key, write()).result()  # LLVM cannot be interrupted, but a wait for it can.


def start_optimizing(key: object, module: IrModule) -> concurrent.futures.Future[LoadedCode]:
    """Builds optimized code on a thread of its own."""
    building = ThreadPool(1, "optimizer").submit(lambda: LoadedCode(_compile(key, module.text, is_optimized=True)))
    _BUILDS.add(building)
    return building


def build_functions(*functions: Function[Any]) -> LoadedCode:
    """For functions that need no other module. Their text is the key, so they may be written anywhere."""
    module = IrModule({})
    for function in functions:
        function.export(module)
    return build(module.text, lambda: module, is_optimized=True)


def _compile(key: object, text: str, is_optimized: bool) -> bytes:
    with _LOCK:
        machine, module = _target_machine(is_optimized), llvm.parse_assembly(text)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        if is_optimized:
            _optimize(module, machine)
        object_file = machine.emit_object(module)
    cache.store_parts(_cache_key(key), [object_file])
    return object_file


def _optimize(module: Any, machine: Any) -> None:
    if hasattr(llvm, "create_pass_builder"):
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
        return
    passes, builder = llvm.ModulePassManager(), llvm.PassManagerBuilder()  # Before llvmlite 0.44.
    builder.opt_level, builder.inlining_threshold, builder.disable_unroll_loops = 2, 225, True
    builder.populate(passes)
    passes.run(module)


def _target_machine(is_optimized: bool) -> Any:
    cpu, features = _processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=cpu, features=features, opt=2 * is_optimized, jit=True)


@functools.cache
def _processor() -> tuple[str, str]:
    """Starts LLVM, and returns this processor's name and features."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for symbol, address in c_library.symbols().items():
        llvm.add_symbol(symbol, address)
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def has_masked_vectors() -> bool:
    """Says whether this processor can load and store some lanes of a vector, and leave the rest."""
    return "+avx2" in _processor()[1].split(",")


def has_half_row_registers() -> bool:
    """Says whether one of this processor's registers holds 16 words."""
    return "+avx512f" in _processor()[1].split(",")


def _cache_key(key: object) -> str:
    return cache.key_of("native", _source_digest(), llvmlite.__version__, llvm.get_process_triple(), _processor(), key)


@functools.cache
def _source_digest() -> str:
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    paths = [path for folder in SOURCE_FOLDERS for path in (package / folder).rglob("*.py")]
    for path in sorted([*paths, *(package / name for name in SOURCE_FILES)]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
