"""The debugger, driven with a mouse and a keyboard in JupyterLab."""

import pytest

from tests.browser.test_widgets import HOSTILE, assert_legible_and_inert

expect = pytest.importorskip("playwright.sync_api", reason="needs the `browser` extra").expect

SETUP = """%load_ext nbgpu
import numpy as np
import nbgpu
values, output = np.arange(128, dtype=np.float32), np.zeros(128, np.float32)
values[70] = -1"""
KERNEL = f"""%%gpu_kernel
__device__ float root(float value) {{
  return sqrtf(value);
}}
__global__ void mirror(const float* values, float* output, int shift) {{
  __shared__ float tile[64];
  int index = blockIdx.x * 64 + threadIdx.x;  // {HOSTILE}
  tile[threadIdx.x] = values[index];
  __syncthreads();
  float total = 0;
  for (int k = 0; k < 3; k++) {{
    total += root(tile[63 - threadIdx.x]);
  }}
  output[index + shift] = total;
}}"""


FIRST_CELLS = (SETUP, KERNEL)


def press(outputs, name, says):
    outputs.get_by_role("button", name=name, exact=True).click()
    expect(outputs).to_contain_text(says)


def enter(outputs, description, text):
    box = outputs.locator(".widget-text", has_text=description).locator("input")
    box.fill(text)
    box.press("Enter")


def row(outputs, name):
    return outputs.locator(".variables tr", has=outputs.page.get_by_text(name, exact=True))


@pytest.mark.parametrize("theme", ["Light", "Dark"])
def test_it_steps_both_ways_and_goes_back_to_a_write(opened, theme):
    opened.use_theme(theme)
    outputs = opened.run("nbgpu.debug(mirror, values, output, 0, grid_dim=2, block_dim=64)")
    expect(outputs.locator(".source")).to_contain_text(HOSTILE)
    press(outputs, "Step ▶", "all 64 threads have just finished line 7")
    expect(row(outputs, "index").locator("td").last).to_have_text("31")
    outputs.locator(".widget-dropdown", has_text="warp").locator("select").select_option("1")
    expect(row(outputs, "index").locator("td").last).to_have_text("63")

    enter(outputs, "line", "total +=")
    press(outputs, "Run ▶", "line 12 (visit 0)")
    press(outputs, "Run ▶", "line 12 (visit 1)")
    press(outputs, "◀ Back", "line 11 (visit 1)")
    press(outputs, "Into", "in root, called from line 12")
    press(outputs, "◀ Run back", "line 12 (visit 0)")
    enter(outputs, "block", "1")
    expect(outputs).to_contain_text("block (1, 0, 0): all 64 threads have just finished line 12 (visit 0)")

    outputs.locator(".variables").get_by_text("tile", exact=True).click()
    expect(outputs.locator(".heat-map")).to_contain_text("in shared memory")
    assert_legible_and_inert(outputs)
    outputs.locator(".heat-map").get_by_text("-1", exact=True).click()
    expect(outputs).to_contain_text("Thread (6, 0, 0) wrote tile[6].")
    expect(outputs).to_contain_text("finished line 8")
    outputs.locator(".source pre", has_text="output[index").click()
    expect(outputs).to_contain_text("finished line 14")


def test_it_finds_the_first_nan_and_who_wrote_an_output(opened):
    outputs = opened.run("nbgpu.debug(mirror, values, output, 0, grid_dim=2, block_dim=64)")
    press(outputs, "First NaN", "Thread (57, 0, 0) made a NaN.")
    expect(outputs).to_contain_text("block (1, 0, 0)")
    enter(outputs, "who wrote", "output[59]")
    expect(outputs).to_contain_text("Thread (59, 0, 0) wrote output[59] = 6.0.")
    press(outputs, "Fault", "The launch has no fault.")
    enter(outputs, "who wrote", "<b>outptu[3]")
    expect(outputs).to_contain_text("Name an element")


def test_a_fault_shows_its_variables_and_opens_the_debugger(opened):
    outputs = opened.run("mirror(values, output, 3, grid_dim=2, block_dim=64)")
    expect(outputs.locator("tr", has_text="index").last).to_contain_text("125")
    expect(outputs).to_contain_text("nbgpu.debug()")
    outputs = opened.run("nbgpu.debug()")
    expect(outputs).to_contain_text("OutOfBounds: mirror writes output[128]")
    press(outputs, "◀ Back", "finished line 11 (visit 3)")
