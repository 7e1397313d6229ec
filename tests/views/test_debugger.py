import functools
import threading

import numpy as np
import pytest

import nbgpu
from nbgpu.measure.debugging import timeline
from nbgpu.measure.debugging.replay import TracedLaunch
from nbgpu.views.debugging import faulting_variables

SOURCE = """
struct Walker { int place; float2 speed; };
__device__ __forceinline__ int advance(int place) {
  return place + 1;
}
__global__ void walk(float* y, int steps, int shift) {
  [[maybe_unused]] __shared__ float trail[40][70];  // <script>alert(1)</script>
  Walker walker = {int(threadIdx.x), {1, 2}};
  for (int step = 0; step < steps; step++) {
    walker.place = advance(walker.place);
    if (threadIdx.x < 40) {
      trail[threadIdx.x][step % 70] = step;
    }
  }
  y[threadIdx.x + shift] = walker.place;
}
"""
compiled = functools.cache(lambda: nbgpu.compile(SOURCE).walk)


class Panel:
    def __init__(self, page, steps, shift=0, place=(), **options):
        trace = nbgpu.debug(compiled(), np.zeros(96, np.float32), steps, shift, grid_dim=1, block_dim=96)
        self.view, self._page = nbgpu.views.debugger(trace.at(*place), **options), page
        rows = self.view.widget.children
        self._controls = {item.description: item for row in rows for item in getattr(row, "children", ())}
        self._panes, self._clicks = [rows[2], rows[4]], rows[-1]

    @property
    def shown(self):
        return self._page("".join(pane.value for pane in self._panes))

    def press(self, description, times=1):
        for _ in range(times):
            self._controls[description].click()
        return self.shown.text

    def set(self, description, value):
        self._controls[description].value = value
        return self.shown.text

    def click(self, command, place=""):
        self._clicks.value = f"{command}|{place}|{id(object())}"
        return self.shown.text

    def row(self, name):
        return next(row[1:] for row in self.shown.rows if row[0] == name)


def test_steps_follow_the_chosen_warp_and_go_back_the_same_way(page):
    panel = Panel(page, 2)
    forward = [panel.press("Step ▶").partition("finished line ")[2][:2] for _ in range(6)]
    assert forward == ["8 ", "9 ", "10", "11", "12", "9 "]
    assert "40 of 96 threads have just finished line 12 (visit 0)" in panel.press("◀ Back")
    panel.set("warp", 2)
    assert "line 11 (visit 0)" in panel.press("◀ Back") and "line 9 (visit 1)" in panel.press("Step ▶")
    assert "line 4 (visit 1), in advance, called from line 10" in panel.press("Into")
    assert panel.row("place")[1:] == [str(place + 1) for place in range(64, 96)]
    panel.set("line", "12")
    assert "does not finish line 12 again" in panel.press("Run ▶")
    panel.set("line", "<b>")
    assert "runs no line with '<b>'" in panel.press("Run ▶")
    assert "no block (5,)" in panel.set("block", "5")


def test_a_finished_call_can_be_entered_backwards_and_the_heat_map_is_of_what_a_line_writes(page):
    assert "in advance, called from line 10" in Panel(page, 2, place=(10,)).press("◀ Back into")
    assert "trail, float32, in shared memory" in Panel(page, 2, place=(12,)).shown.text


def test_it_goes_far_beyond_the_steps_that_it_keeps_and_back(page, monkeypatch):
    monkeypatch.setattr(timeline, "MOST_STEPS", 1 << 13)
    panel = Panel(page, 5000, place=(15,))
    assert panel.row("walker.place")[1] == "5000"
    panel.set("line", "trail[thread")
    panel.press("◀ Run back", 3)
    assert panel.row("step") == ["4997"]
    panel.set("line", "Walker walker")
    panel.press("◀ Run back")
    assert panel.row("walker.place")[1:4] == ["0", "1", "2"]


def test_steps_deep_in_a_loop_find_their_moments_fetched(page, monkeypatch):
    monkeypatch.setattr(timeline, "QUICK_SECONDS", 0)
    monkeypatch.setattr(timeline, "SECONDS_PER_MOVE", 1e9)  # Each replay then keeps the fewest moments.
    panel, run, threads = Panel(page, 5000, place=(15,)), TracedLaunch.run, set()
    monkeypatch.setattr(TracedLaunch, "run", lambda *args: threads.add(threading.current_thread()) or run(*args))
    assert "line 9" in panel.press("◀ Back", 81) and panel.row("walker.place")[1] == "4980"
    assert threads and threading.current_thread() not in threads


def test_a_click_goes_to_the_last_write_before_now(page):
    panel = Panel(page, 200, place=("trail[thread", 150), show="trail")
    assert "Thread (35, 0, 0) wrote trail[35][66]." in panel.click("write|trail", 35 * 70 + 66)
    assert panel.row("step") == ["136"] and panel.row("35") == ["134", "135", "136", "67", "68", "69"]  # The last page.
    assert "line 8 (visit 0)" in panel.click("write|walker.speed.y", 3)
    assert "Nothing has written trail[0][1] yet" in panel.click("write|trail", 1)


def test_a_small_launch_opens_at_its_fault_and_keeps_a_static_form(page):
    static = page(Panel(page, 2, shift=3).view)
    assert "OutOfBounds: walk writes y[96]" in static.text and "<script>alert(1)</script>" in static.text
    assert "script" not in static.tags and "frozen" in static.text


def test_a_faults_display_has_the_variables_that_its_line_names(page):
    with pytest.raises(nbgpu.OutOfBounds) as caught:
        compiled()(np.zeros(96, np.float32), 2, 3, grid_dim=1, block_dim=96)
    shown = page(faulting_variables(caught.value))
    assert shown.rows == [["shift", "3"], ["walker.place", "95"], ["walker.speed.x", "1"], ["walker.speed.y", "2"]]
    assert "nbgpu.debug()" in shown.text


def test_it_says_what_it_needs(page):
    with pytest.raises(nbgpu.ArgumentError, match="needs a trace"):
        nbgpu.views.debugger(compiled())
    with pytest.raises(nbgpu.ArgumentError, match="variables there are: y, steps, shift, trail"):
        Panel(page, 1, show="tail")
