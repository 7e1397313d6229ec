"""The debugger's widget, and a fault's variables. They load the simulator only when they are shown.

`controls` has the buttons, which move a `Cursor`. After each move, `panes` draws the source and a table of variables
for one warp, and `heat_map` draws one of them whole. A click in a pane reaches Python as text in a hidden box.
"""

import os
from typing import TYPE_CHECKING

from nbgpu.errors import ArgumentError, KernelFault, entry_point
from nbgpu.views.live import View
from nbgpu.views.markup import Html
from nbgpu.wording import describe

if TYPE_CHECKING:
    from nbgpu.measure.debugging.trace import Trace


@entry_point
def debugger(trace: "Trace", show: str | None = None) -> View:
    """Returns the widget that a trace shows as. `show` names the variable that its heat map starts with."""
    from nbgpu.measure.debugging.trace import Trace
    from nbgpu.views.debugging.controls import Debugger

    if not isinstance(trace, Trace):
        raise ArgumentError(f"debugger needs a trace, but got {describe(trace)}\n  Make one with nbgpu.debug.")
    controls = Debugger(trace, show)
    return View(controls.widget, controls.static, repr(trace))


def faulting_variables(fault: KernelFault) -> Html | None:
    """Returns the variables of a fault's line, and how to open the debugger there."""
    if fault.thread is None or os.environ.get("NBGPU_FAULT_VARIABLES") == "0":
        return None
    from nbgpu.views.debugging.fault_variables import fault_pane

    return fault_pane(fault)
