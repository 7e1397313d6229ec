"""Plays a simulation: the same launch again and again, with a picture of each frame."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.errors import ArgumentError, KernelFault, entry_point, require_count
from nbgpu.measure.arguments import Snapshot, array_of
from nbgpu.runtime.context import context
from nbgpu.runtime.kernel import Kernel, launch_given_to
from nbgpu.views import drawing, markup
from nbgpu.views.drawing import Draw, Key
from nbgpu.views.faults import show_error
from nbgpu.views.kernels import kernel_name, with_own_variables
from nbgpu.views.live import View
from nbgpu.views.markup import Html
from nbgpu.wording import counted

FRAME_MS = 100
MOST_FRAME_BYTES = 2 << 30  # For all frames together.
STILLS = 3
UNCHANGING = "No step after the first changes this array. If each step reads one array and writes another, pass "


@entry_point
def play(
    step: Callable[..., Any],
    /,
    *args: Any,
    frames: int = 50,
    steps_per_frame: int = 1,
    swap: Sequence[Any] = (),
    show: Any = None,
    draw: Draw | None = None,
    **named: Any,
) -> View:
    """Launches a kernel again and again on copies of the arguments, and plays the result as a film.

    `swap=(current, next)` makes those arrays trade places after each step. An argument that is a function gets the
    step's number, from 0. `step` may be a Python function that makes several launches. For `show` and `draw`, see
    `sliders`.
    """
    import ipywidgets

    if not callable(step) or isinstance(step, functools.partial):  # A `Kernel` is a `partial` too.
        step, args, named = launch_given_to("play", step, args, named)
        step = with_own_variables(step)
    require_count("frames", frames, least=1)
    require_count("steps_per_frame", steps_per_frame, least=1)
    arguments = drawing.keyed(args, named)
    simulation = _Simulation(step, arguments, swap)
    shown = drawing.key_of(show, arguments, "show") if show is not None else simulation.newest
    film = _Film(simulation, shown, int(frames), int(steps_per_frame), draw)

    player = ipywidgets.Play(max=film.last, interval=FRAME_MS)
    slider = ipywidgets.IntSlider(max=film.last, description="frame")
    ipywidgets.link((player, "value"), (slider, "value"))
    page = ipywidgets.HTML(film.page(0))
    slider.observe(lambda _: setattr(page, "value", film.page(slider.value)), "value")
    return View(ipywidgets.VBox([ipywidgets.HBox([player, slider]), page]), film.stills, film.summary)


class _Simulation:
    """Owns the copies of the arguments, which each step changes."""

    def __init__(self, step: Callable[..., Any], arguments: drawing.Arguments, swap: Sequence[Any]) -> None:
        if not isinstance(swap, tuple | list) or len(swap) == 1 or len(set(map(id, swap))) < len(swap):
            raise ArgumentError("swap needs two or more different arrays, as in swap=(current, next)")
        self._swapped = [drawing.key_of(array, arguments, "each array in swap") for array in swap]
        if len({(array.shape, array.dtype) for array in map(array_of, swap) if array is not None}) > 1:
            raise ArgumentError("the arrays in swap must have one shape and one type")
        self.newest = self._swapped[-2] if swap else None  # Where the latest result is, between steps.
        self.name = kernel_name(step) if isinstance(step, Kernel) else getattr(step, "__name__", "step")
        self.steps_done = 0
        self._step = step
        self._functions_of_step = {key: value for key, value in arguments.items() if callable(value)}
        self._copies: dict[Key, Any] = Snapshot(arguments).copies(context().backend)

    def advance(self) -> None:
        args, named = drawing.unkeyed(self._arguments())
        self._step(*args, **named)
        # Each array moves one place to the front, and the oldest goes to the back to be overwritten.
        arrays = [self._copies[key] for key in self._swapped]
        self._copies.update(zip(self._swapped, arrays[1:] + arrays[:1]))
        self.steps_done += 1

    def read(self, key: Key | None) -> Array:
        """Without a key, it reads the first array that the step may write."""
        return np.array(self._copies[drawing.output_key(self._step, self._arguments()) if key is None else key])

    def _arguments(self) -> dict[Key, Any]:
        return self._copies | {key: function(self.steps_done) for key, function in self._functions_of_step.items()}


class _Film:
    """Runs a simulation to its end or its first fault, and keeps the frames. Frame 0 is the start."""

    def __init__(self, simulation: _Simulation, shown: Key | None, frames: int, steps: int, draw: Draw | None) -> None:
        self._name, self._steps, self._draw = simulation.name, steps, draw
        self._frames = [simulation.read(shown)]
        if (size_bytes := (frames + 1) * self._frames[0].nbytes) > MOST_FRAME_BYTES:
            raise ArgumentError(
                f"{frames:,} frames would take {markup.size(size_bytes)}, and the limit is "
                f"{markup.size(MOST_FRAME_BYTES)}\n  Ask for fewer frames, with more steps_per_frame."
            )
        self._fault: KernelFault | None = None
        try:
            for _ in range(frames):
                for _ in range(steps):
                    simulation.advance()
                self._frames.append(simulation.read(shown))
        except KernelFault as fault:
            if not simulation.steps_done:
                raise
            self._fault = fault
        self.last = len(self._frames) - 1
        self.summary = f"{self._name}, {simulation.steps_done:,} steps in {self.last:,} frames"
        if self._fault:
            self.summary += f", and then {type(self._fault).__name__}: {self._fault}"
        self._limits = _finite_limits(self._frames) if drawing.is_drawable(self._frames[0]) else None
        self._is_still = self.last > 1 and all(item.tobytes() == self._frames[1].tobytes() for item in self._frames[2:])
        self._picture = functools.lru_cache(maxsize=256)(self._render)

    def page(self, frame: int) -> Html:
        return markup.panel(self._title(frame), self._picture(frame), *self._remarks())

    def stills(self) -> Html:
        frames = np.unique(np.linspace(0, self.last, STILLS).astype(int)).tolist()
        style = "flex:1 1 220px;max-width:420px"
        cards = [markup.tag("div", markup.paragraph(self._title(at)), self._picture(at), style=style) for at in frames]
        return markup.panel(None, markup.tag("div", *cards, style="display:flex;flex-wrap:wrap"), *self._remarks())

    def _render(self, frame: int) -> Html:
        return drawing.picture(self._frames[frame], self._draw, self._limits)

    def _title(self, frame: int) -> str:
        steps = frame * self._steps
        return f"{self._name} after {counted(steps, 'step')}"

    def _remarks(self) -> list[Html]:
        if self._fault:
            return [markup.paragraph("The film ends early, at this fault:"), show_error(self._fault)]
        return [markup.note(UNCHANGING, markup.code("swap=(current, next)"), ".")] * self._is_still


def _finite_limits(frames: list[Array]) -> drawing.Limits | None:
    """Returns one scale for all frames, or a fading spot would look as bright at the end as at the start."""
    finite = (values[np.isfinite(values)] for values in (frame.astype(np.float64) for frame in frames))
    ranges = [(values.min(), values.max()) for values in finite if values.size]
    return (min(low for low, _ in ranges), max(high for _, high in ranges)) if ranges else None
