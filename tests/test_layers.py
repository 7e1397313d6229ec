import ast
import collections
import functools
import graphlib
import pickle
import re
from pathlib import Path

import pytest

import nbgpu

PACKAGE = Path(nbgpu.__file__).parent
LAYERS = [
    *("__main__", "cli", "__init__", "notebook", "views", "exercises", "measure", "programs", "wrapping"),
    *("kernels", "runtime", "cuda", "simulator", "guarding", "backend", "native", "compiler", "faults", "printf"),
    *("ptx", "info", "errors", "dtypes", "sizes", "recent", "wording", "host"),
]
SIMULATOR_LAYERS = [
    *("device", "sampling", "module", "hidden_locals", "memoization", "streams", "launch", "executable"),
    *("checks", "instructions"),
    *(
        "libc",
        "codegen",
        "engine",
        "vectorizer",
        "memory",
        "state",
        "analysis",
        "limits",
        "settings",
        "exemptions",
        "reports",
    ),
    "addresses",
]
ONLY_IN = {"IPython": "notebook", "llvmlite": "native", "cuda.bindings.driver": "cuda"}
ONLY_IN |= {"ipywidgets": "views", "matplotlib": "views"}
# The native language has the same terms as PTX does, and both classes called `Trial` are public.
SHARED_CLASS_NAMES = {"Function", "Thread", "Value", "Variable", "Vector", "Trial"}


@functools.cache
def imported_by(path):
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    whole = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    parts = (node for node in nodes if isinstance(node, ast.ImportFrom))
    return whole + [f"{node.module}.{alias.name}" for node in parts for alias in node.names]


def imports():
    for path in sorted(PACKAGE.rglob("*.py")):
        yield from ((path.relative_to(PACKAGE).parts[0].removesuffix(".py"), name) for name in imported_by(path))


def test_imports_run_down_the_layers():
    for layer, name in imports():
        if name.split(".")[0] == "nbgpu":
            target = [*name.split("."), "__init__"][1]
            assert LAYERS.index(layer) <= LAYERS.index(target), f"{layer} imports {name}"
            assert (layer, target) != ("cuda", "simulator")


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions count, and so do those that are only for types."""
    paths = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {
        name: {target if target in paths else target.rpartition(".")[0] for target in imported_by(path)} - {name}
        for name, path in paths.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(paths)


def test_the_simulators_imports_run_down_its_own_layers():
    for path in (PACKAGE / "simulator").rglob("*.py"):
        own = path.relative_to(PACKAGE / "simulator").parts[0].removesuffix(".py")
        for name in (name for name in imported_by(path) if name.startswith("nbgpu.simulator.")):
            assert SIMULATOR_LAYERS.index(own) <= SIMULATOR_LAYERS.index(name.split(".")[2]), f"{path} imports {name}"


def test_a_class_name_has_one_meaning():
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py"))
    counts = collections.Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert {name for name, count in counts.items() if count > 1 and not name.startswith("_")} <= SHARED_CLASS_NAMES


def test_each_outside_library_has_one_home():
    homes = {(library, layer) for layer, name in imports() for library in ONLY_IN if name.startswith(library)}
    assert homes == set(ONLY_IN.items())


def test_importing_touches_neither_driver_nor_ipython(python):
    result = python("import sys, nbgpu; print([name for name in ('IPython', 'cuda.bindings') if name in sys.modules])")
    assert result.stdout == "[]\n"


ERRORS = [item for item in vars(nbgpu).values() if isinstance(item, type) and issubclass(item, nbgpu.Error)]


@pytest.mark.parametrize("kind", ERRORS)
def test_errors_pickle(kind):
    has_line = issubclass(kind, nbgpu.CompileError | nbgpu.KernelFault | nbgpu.Unsupported)
    error = kind("what happened", 7) if has_line else kind("what happened")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), getattr(copy, "line", 7)) == (kind, "what happened", 7)


def test_no_pattern_repeats_a_group_possessively():
    """Before Python 3.11.5, `(?:ab)*+` can keep a last round that failed. `(?>(?:ab)*)` is the same, and right."""
    texts = {path: path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
    assert [path.name for path, text in texts.items() if re.search(r"(?<!\\)\)[*+?]\+", text)] == []
