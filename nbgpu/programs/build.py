"""Compiles a project with nvcc, and links its host code against the loader in place of libcudart."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nbgpu.compiler.cache import Output
from nbgpu.compiler.source import Source
from nbgpu.compiler.standard import include_dir
from nbgpu.host import ThreadPool
from nbgpu.programs import diagnostics
from nbgpu.programs.nvcc import DEPENDENCIES, WORK, Made, Nvcc, NvccStep, StepFailed
from nbgpu.programs.project import Project, TranslationUnit

LOADER, LIBRARY = "libnbgpu_loader.so", "program.so"
MOST_JOBS = 8
# Every call keeps its frame, for reports. Unused functions can be dropped, with any calls in them that we lack.
HOST_FLAGS = "-Xcompiler=-fPIC,-g,-fno-optimize-sibling-calls,-ffunction-sections"
SHARED_LIBRARY = ("-shared", "-cudart=none", "-cudadevrt=none", "--no-device-link")
# NVIDIA's surface functions give way to ours, which are plain loads and stores, and so are checked.
NO_SURFACES = "-D__SURFACE_INDIRECT_FUNCTIONS_H__"
OUR_SURFACES = "#ifdef __CUDACC__\n#include <nbgpu/detail/surfaces.cuh>\n#endif\n"
# malloc and its kin, then the forms of `new` and `delete`. loader.cpp has a wrapper for each.
ALLOCATORS = ("malloc", "calloc", "realloc", "free", "_Znwm", "_Znam", "_ZdlPv", "_ZdaPv", "_ZdlPvm", "_ZdaPvm")


@dataclass
class BuiltProgram:
    """A built program. Its two libraries lie in `folder`, which lasts for one run."""

    project: Project
    arch: str
    folder: Path
    modules: list[tuple[TranslationUnit, Output]]  # The device code, in the order in which the host code registers it.
    warnings: list[str]
    imports: frozenset[str]  # The functions that its host code calls in other libraries.

    @property
    def library(self) -> Path:
        return self.folder / LIBRARY

    @property
    def loader(self) -> Path:
        return self.folder / LOADER

    def debug_ptx(self, unit: TranslationUnit, preamble: str) -> str:
        """Compiles a unit's device code again, with the debug information that names its variables.

        Returns no text if that fails.
        """
        step = _compilation(self.project, unit, self.arch, ["-ptx", "-G"], ["unit.ptx"], preamble)
        try:
            with tempfile.TemporaryDirectory(prefix="nbgpu-") as scratch:  # The debugger asks after the run.
                return _nvcc(self.project, Path(scratch)).make(step).outputs[0].decode(errors="replace")
        except StepFailed:
            return ""


def build(project: Project, arch: str, folder: Path, api_names: Callable[[], Iterable[str]]) -> BuiltProgram:
    """`api_names` gives the runtime calls that exist."""
    nvcc = _nvcc(project, folder)
    flags = ["-c", HOST_FLAGS, "-Xptxas=-v", "--keep", f"--keep-dir={WORK}"] + ["-lineinfo"] * (
        "-G" not in project.flags
    )
    steps = [_compilation(project, unit, arch, flags, ["unit.o", "unit.ptx", "unit.cubin"]) for unit in project.units]
    with ThreadPool(MOST_JOBS, "nvcc") as pool:
        try:
            compiling = pool.map(nvcc.make, steps)
            # The loader is the same for every project, so its step runs in a fixed directory and is cached once.
            loader = pool.submit(Nvcc(Path("/"), (), folder).make, _loader(api_names()))
            compiled, (loader_content,) = list(compiling), loader.result().outputs
            (library,) = pool.submit(nvcc.make, _link(project, compiled, loader_content)).result().outputs
        except StepFailed as failure:
            raise diagnostics.error_from(str(failure), project) from None
        finally:
            nvcc.stop()
    (folder / LOADER).write_bytes(loader_content)
    (folder / LIBRARY).write_bytes(library)
    modules = [
        (unit, Output(ptx.decode(errors="replace"), cubin, log))
        for unit, (log, (_, ptx, cubin)) in zip(project.units, compiled)
        if ptx
    ]
    warnings = [text for made in compiled for text in diagnostics.warnings_in(made.log, project)]
    return BuiltProgram(project, arch, folder, modules, list(dict.fromkeys(warnings)), _imports(folder / LIBRARY))


def _imports(library: Path) -> frozenset[str]:
    listing = subprocess.run(
        ["nm", "--dynamic", "--undefined-only", library], capture_output=True, text=True, check=True
    )
    return frozenset(re.findall(r"(?m)^ +U (\w+)", listing.stdout))


def _nvcc(project: Project, scratch: Path) -> Nvcc:
    beside_text = [project.directory] * any(not file.is_on_disk for file in project.files)
    return Nvcc(project.directory, [*project.include_dirs, include_dir(), *beside_text], scratch)


def _compilation(
    project: Project, unit: TranslationUnit, arch: str, flags: Sequence[str], outputs: Sequence[str], preamble: str = ""
) -> NvccStep:
    """nvcc gets a file of ours that includes the user's, so that their names and defines stay out of its shell."""
    body = "".join(f'#include "{file.name}"\n' if file.is_on_disk else _named(file.name, file.source) for file in unit)
    files = {f"include/{name}": _named(name, cell) for name, cell in _cells_in_reach(project).items()}
    files[main := f"unit{unit[0].suffix}"] = OUR_SURFACES + preamble + project.defines + body
    target = f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}"
    paths = ["-MD", "-MF", f"{WORK}/{DEPENDENCIES}", f"{WORK}/{main}", "-o", f"{WORK}/{outputs[0]}"]
    inputs = {name: text.encode(errors="replace") for name, text in files.items()}
    return NvccStep(
        [target, NO_SURFACES, *flags, *project.flags, *paths],
        inputs,
        outputs,
        [Path(file.name).parent for file in unit if file.is_on_disk],
    )


def _named(name: str, source: Source) -> str:
    return f'#line 1 "{name}"\n{source.code}'


def _cells_in_reach(project: Project) -> dict[str, Source]:
    """Leaves out any header cell whose name would put its copy outside the step's folder."""
    return {
        name: cell
        for name, cell in project.header_cells.items()
        if not Path(name).is_absolute() and ".." not in Path(name).parts
    }


def _loader(api_names: Iterable[str]) -> NvccStep:
    forwards = " ".join(f"FORWARD({name})" for name in sorted(api_names))
    sources = (Path(__file__).with_name(name).read_bytes() for name in ("loader.cpp", "launches.cpp"))
    text = b"".join([f"#define API {forwards}\n".encode(), *sources])
    # With versions on its symbols, a real libcudart in the same process cannot take their place.
    flags = ["-O1", "-std=c++17", "-Xcompiler=-fPIC", f"-Xlinker=-soname={LOADER},--default-symver", "-ldl"]
    arguments = [*SHARED_LIBRARY, *flags, f"{WORK}/loader.cpp", "-o", f"{WORK}/{LOADER}"]
    return NvccStep(arguments, {"loader.cpp": text}, [LOADER])


def _link(project: Project, compiled: Sequence[Made], loader: bytes) -> NvccStep:
    inputs = {f"{number}.o": made.outputs[0] for number, made in enumerate(compiled)} | {LOADER: loader}
    linker_flags = [
        *("--no-undefined", "--require-defined=main", "--gc-sections", f"--version-script={WORK}/exports"),
        *(f"--wrap={name}" for name in ALLOCATORS),
        "--trace",  # Lists the libraries that it reads, for the cache.
    ]
    files = [f"{WORK}/{name}" for name in inputs]
    arguments = [*SHARED_LIBRARY, f"-Xlinker={','.join(linker_flags)}", *files, *project.flags, "-lpthread"]
    exports = {"exports": b"{ global: main; local: *; };"}
    return NvccStep([*arguments, "-o", f"{WORK}/{LIBRARY}"], inputs | exports, [LIBRARY])
