"""What the compiler made of a kernel or a module."""

import copy

from nbgpu.compiler.build import Entry
from nbgpu.errors import Error
from nbgpu.runtime.code import Code
from nbgpu.runtime.context import context
from nbgpu.runtime.kernel import Kernel
from nbgpu.runtime.module import Module, code_of
from nbgpu.runtime.variables import module_variables
from nbgpu.views import listing, markup
from nbgpu.views.markup import Html
from nbgpu.views.registry import displays
from nbgpu.wording import plural
from nbgpu.wrapping.wrapped import WrappedKernel

HEADER = ("", "Registers", "Shared memory", "Local memory")


@displays(Kernel)
def show_kernel(kernel: Kernel) -> Html:
    title = f"Kernel {kernel_name(kernel)}"
    try:
        return _panel(title, kernel.code, [kernel])
    except Error as error:  # Its cell has failed, or it is a wrapped kernel that has not been launched.
        return markup.panel(title, listing.code_cell(str(error)).content)


@displays(Module)
def show_module(module: Module) -> Html:
    kernels = [module[name] for name in module]
    return _panel(f"Module with {len(kernels) or 'no'} {plural(len(kernels), 'kernel')}", code_of(module), kernels)


def with_own_variables(kernel: Kernel) -> Kernel:
    """Returns a kernel whose launches leave this one's `__device__` variables as they are."""
    has_variables = not isinstance(kernel, WrappedKernel) and module_variables(kernel.code.base().binary.program)
    return copy.deepcopy(kernel) if has_variables else kernel


def kernel_name(kernel: Kernel) -> str:
    """Returns its name, with any template arguments and tuned launch options."""
    return repr(kernel).removeprefix("<kernel ").removesuffix(">")


def _panel(title: str, code: Code, kernels: list[Kernel]) -> Html:
    build = code.base()
    rows: list[list[object]] = []
    for kernel in kernels:
        entries = kernel.entries(context().backend)
        rows += map(_row, entries)
        if not entries:  # A template has no code until it has its arguments.
            texts = [item.text for item in build.templates.get(kernel.name, [])[-1:]] or [kernel.name]
            rows.append([_signature(texts[0]), "-", "-", "-"])
    table = markup.table(rows, HEADER, "lrrr") if rows else None
    return markup.panel(title, table, markup.note(f"From {build.source.label}, for {build.binary.program.target}."))


def _row(entry: Entry) -> list[object]:
    registers, shared_bytes, local_bytes, *_ = entry.resources
    local = markup.colored(markup.size(local_bytes), markup.ORANGE) if local_bytes else markup.size(0)
    return [_signature(entry.signature.removeprefix("__global__ void ")), registers, markup.size(shared_bytes), local]


def _signature(text: str) -> Html:
    return markup.code(*listing.highlight(" ".join(text.split())))
