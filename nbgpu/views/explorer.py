"""How a block's size, registers and shared memory decide occupancy."""

import math
from typing import Any

from nbgpu.errors import ArgumentError, entry_point
from nbgpu.info import Info
from nbgpu.runtime.context import context
from nbgpu.runtime.kernel import Kernel
from nbgpu.runtime.launch.shape import dimensions
from nbgpu.views import markup, plots
from nbgpu.views.kernels import kernel_name
from nbgpu.views.live import View
from nbgpu.views.markup import Html
from nbgpu.wording import counted, describe

LABELS = {
    "threads_per_block": "Threads per block",
    "registers_per_thread": "Registers per thread",
    "shared_mem_bytes": "Shared bytes per block",
}
LIMITS = {"warps": "warp slots", "blocks": "block slots", "threads": "the size of a block"}


@entry_point
def occupancy(
    kernel: Kernel | None = None,
    block_dim: Any = None,
    *,
    threads_per_block: int | None = None,
    registers_per_thread: int | None = None,
    shared_mem_bytes: int | None = None,
    info: Info | str | None = None,
) -> View:
    """Shows the occupancy of a kernel, or of bare numbers, with a slider for each and a choice of GPU.

    A kernel brings its registers and `__launch_bounds__`, and its static shared memory adds to `shared_mem_bytes`.
    """
    import ipywidgets

    if not isinstance(kernel, Kernel | None):
        raise ArgumentError(f"occupancy needs a kernel, or numbers by name, but got {describe(kernel)}")
    gpu = context().info if info is None else info if isinstance(info, Info) else Info.from_name(info)
    entry = kernel.entry() if kernel else None
    resources = entry.resources if entry else None
    bound = (entry.function.most_threads or 0) if entry else 0  # 0 without `__launch_bounds__`.
    if registers_per_thread is None:
        registers_per_thread = resources.registers if resources else 32
    tuned = kernel.launch_options if kernel else {}
    if threads_per_block is None:
        block_dim = tuned.get("block_dim", bound or 256) if block_dim is None else block_dim
        threads_per_block = math.prod(dimensions("occupancy", "block_dim", block_dim))
    elif block_dim is not None:
        raise ArgumentError("occupancy takes block_dim or threads_per_block, but got both")
    if shared_mem_bytes is None:
        shared_mem_bytes = tuned.get("shared_mem_bytes", 0)
    block = dict(zip(LABELS, (threads_per_block, registers_per_thread, shared_mem_bytes)))
    gpu.residency(**block)  # It refuses what is not a count.
    block["shared_mem_bytes"] += resources.shared_bytes if resources else 0
    barriers = {"barriers": resources.barriers if resources else 0}
    title = f"Occupancy of {kernel_name(kernel)}" if kernel else "Occupancy"

    gpus = {other.name: other for other in [gpu, *Info.known()] if other is gpu or other.name != gpu.name}
    look: dict[str, Any] = {"style": {"description_width": "170px"}, "layout": {"width": "560px"}}
    choice = ipywidgets.Dropdown(options=list(gpus), value=gpu.name, description="GPU", **look)
    sliders = {
        name: ipywidgets.IntSlider(value, 0, max(value, 1), description=LABELS[name], continuous_update=False, **look)
        for name, value in block.items()
    }
    page = ipywidgets.HTML()

    def fit_sliders(_: object = None) -> None:
        for name, values in _ranges(gpus[choice.value], bound).items():
            slider = sliders[name]
            slider.max = max(values[-1], slider.value)  # What this GPU cannot hold is shown as that, not trimmed.
            # A slider can rest only on a whole number of steps from its start.
            slider.step, slider.min = (
                (values.step, values.start) if slider.value in values else (1, min(values.start, 1))
            )

    def redraw(_: object = None) -> None:
        values = {name: slider.value for name, slider in sliders.items()}
        page.value = str(_page(title, gpus[choice.value], values | barriers, bound))

    fit_sliders()
    redraw()
    choice.observe(fit_sliders, "value")
    for control in (choice, *sliders.values()):
        control.observe(redraw, "value")
    widget = ipywidgets.VBox([choice, *sliders.values(), page])
    return View(
        widget, lambda: Html(page.value), f"{title} on the {gpu.name}: {_verdict(gpu, block | barriers, bound)}"
    )


def _ranges(info: Info, bound: int) -> dict[str, range]:
    unit = info.shared_memory_allocation_unit_size
    most = min(bound or info.max_thread_block_size, info.max_thread_block_size)
    step = 1 if most % info.warp_size else info.warp_size
    return {
        "threads_per_block": range(step, most + 1, step),
        "registers_per_thread": range(info.max_registers_per_thread + 1),
        "shared_mem_bytes": range(0, info.max_shared_bytes_per_block + 1, unit),
    }


def _fraction(info: Info, block: dict[str, int], bound: int) -> float:
    return 0.0 if 0 < bound < block["threads_per_block"] else info.occupancy(**block)


def _verdict(info: Info, block: dict[str, int], bound: int) -> str:
    if 0 < bound < block["threads_per_block"]:
        return f"0%, since its __launch_bounds__ allow only {bound} threads in a block."
    blocks, limits = info.residency(**block)
    fraction = info.occupancy(**block)
    reason = f"limited by {' and '.join(LIMITS.get(limit, limit) for limit in limits)}"
    if not blocks:
        return f"0%, since no such block fits, {reason}."
    most = info.warps_per_multiprocessor
    held = f"{counted(blocks, 'block')} and {round(fraction * most)} of {most} warps on each SM"
    return f"{fraction:.0%}, with {held}{f', {reason}' * (fraction < 1)}."


def _page(title: str, info: Info, block: dict[str, int], bound: int) -> Html:
    fraction = _fraction(info, block, bound)
    with plots.figure(8, 2.3) as figure:
        for axes, (name, values) in zip(figure.subplots(1, 3, sharey=True), _ranges(info, bound).items()):
            unit = 1024 if name == "shared_mem_bytes" else 1
            curve = [100 * _fraction(info, block | {name: value}, bound) for value in values]
            axes.step([value / unit for value in values], curve, where="pre")
            axes.plot(block[name] / unit, 100 * fraction, "o", color=markup.ORANGE, clip_on=False)
            axes.set(xlabel=LABELS[name].replace("bytes", "KiB"), ylim=(0, 105), yticks=range(0, 101, 25))
            axes.grid(axis="y")
        figure.axes[0].set_ylabel("Occupancy, %")
        picture = markup.image(plots.png(figure), "Occupancy as each of the three numbers varies alone")
    numbers = ", ".join(f"{block[name]:,} {label.lower()}" for name, label in LABELS.items())
    return markup.panel(
        f"{title} on the {info.name}",
        markup.paragraph(markup.bar(fraction), " ", _verdict(info, block, bound)),
        picture,
        markup.note(f"The dot is {numbers}. Each curve varies one of them."),
        markup.note(f"Its __launch_bounds__ allow blocks of up to {bound} threads.") if bound else None,
    )
