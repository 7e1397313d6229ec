"""Each widget, driven with a mouse and a keyboard in JupyterLab."""

import re

import nbformat
import pytest

expect = pytest.importorskip("playwright.sync_api", reason="needs the `browser` extra").expect

HOSTILE = """</pre><script>window.attacked = 1</script><img src=x onerror='window.attacked = 1'> "$a$" &amp;"""
KERNELS = f"""%%gpu_kernel
__global__ void ramp(float* values, float slope, int shift) {{
  float height = slope * threadIdx.x;
  values[threadIdx.x + shift] += height;  // {HOSTILE}
}}

__global__ void reverse(int* values) {{
  __shared__ int tile[64];
  tile[threadIdx.x] = values[threadIdx.x];  // {HOSTILE}
#ifndef RACY
  __syncthreads();
#endif
  values[threadIdx.x] = tile[63 - threadIdx.x];
}}"""
SETUP = "%load_ext nbgpu\nimport numpy as np\nimport nbgpu\nvalues = np.zeros(64, np.float32)"
SLIDERS = "nbgpu.views.sliders(ramp, values, slope=(0.0, 4.0, 0.5), shift=(-1, 1), grid_dim=1, block_dim=64)"
LONG = """%%gpu_kernel
__global__ void long_one(volatile int* x, int* y) {
#pragma unroll
  for (int i = 0; i < 1200; i++) *x = i;
  atomicAdd(y, 1);
}"""
ENDLESS = """%%gpu_kernel
__global__ void endless(volatile float* values, int turns) {
  while (turns > 1) *(volatile unsigned*)values += 1;  // A float would stop changing, and be found a deadlock.
}"""
AUTOTUNE = """
import pathlib, time

def shift(candidate):
    while candidate.block_dim > 32 and not pathlib.Path("go_on").exists():
        time.sleep(0.05)
    return 0

nbgpu.autotune(ramp, values, 1.0, shift, grid_dim=1, block_dim=[32, 64, 128], reference=False, remember=False)"""
# Gives the pieces of text whose contrast with the backgrounds under them is too low to read.
FAINT = """root => {
  const parse = color => [...color.match(/[\\d.]+/g).map(Number), 1].slice(0, 4);
  const background = node => {
    const [red, green, blue, alpha] = parse(getComputedStyle(node).backgroundColor);
    const under = alpha < 1 ? background(node.parentElement) : [0, 0, 0];
    return [red, green, blue].map((value, index) => alpha * value + (1 - alpha) * under[index]);
  };
  const light = color => 0.05 + [0.2126, 0.7152, 0.0722].reduce(
    (sum, weight, index) => sum + weight * ((color[index] / 255 + 0.055) / 1.055) ** 2.4, 0);
  return [...root.querySelectorAll(".nbgpu *:not(style), [class*=ansi-]")].filter(node => {
    const ratio = light(parse(getComputedStyle(node).color)) / light(background(node));
    const hasText = [...node.childNodes].some(child => child.nodeType === Node.TEXT_NODE && child.data.trim());
    return hasText && Math.max(ratio, 1 / ratio) < 2.5;
  }).map(node => node.textContent);
}"""


FIRST_CELLS = (SETUP, KERNELS)


@pytest.fixture(autouse=True)
def idle_afterwards(opened):
    """The tests share a kernel, and one that fails may leave it in an endless loop."""
    yield
    opened.interrupt_if_busy()


@pytest.fixture(scope="module", params=["Light", "Dark"])
def notebook(opened, request):
    opened.use_theme(request.param)
    return opened


def slide(outputs, description, *keys):
    handle = outputs.locator(".widget-slider", has_text=description).get_by_role("slider")
    for key in keys:
        handle.press(key)


def assert_legible_and_inert(outputs):
    expect(outputs.locator(".nbgpu").first).to_be_visible()
    assert outputs.evaluate(FAINT) == []
    assert outputs.locator("script, [onerror], mjx-container").count() == 0
    assert outputs.page.evaluate("window.attacked") is None


def test_source_and_assembly_are_linked_both_ways(notebook):
    outputs = notebook.run("nbgpu.views.assembly(ramp)")
    source, assembly = outputs.locator(".source pre"), outputs.locator(".assembly pre")
    store, convert = assembly.filter(has_text="st.global"), assembly.filter(has_text="cvt.rn.f32")
    height, update = source.filter(has_text="float height"), source.filter(has_text="+= height")
    expect(update).to_contain_text(HOSTILE)
    assert_legible_and_inert(outputs)
    for pointed, lit, unlit in [(update, store, convert), (convert, height, update), (store, update, height)]:
        pointed.hover()
        expect(lit).not_to_have_css("box-shadow", "none")
        expect(unlit).to_have_css("box-shadow", "none")


def test_a_click_and_the_menu_are_one_selection(opened):
    opened.run(LONG)
    outputs = opened.run("nbgpu.views.assembly(long_one)")
    source, assembly, menu = (
        outputs.locator(".source pre"),
        outputs.locator(".assembly pre"),
        outputs.get_by_label("Line"),
    )
    menu.select_option(label="4: for (int i = 0; i < 1200; i++) *x = i;")
    expect(outputs).to_contain_text("PTX of line 4")
    source.filter(has_text="atomicAdd").click()
    expect(menu).to_have_value("5: atomicAdd(y, 1);")
    expect(assembly.filter(has_text="atom.")).to_be_visible()
    expect(outputs).to_contain_text(f"PTX of line 5: {assembly.count()} of ")
    outputs.get_by_role("button", name="SASS").click()
    expect(assembly.filter(has_text="RED")).to_be_visible()
    expect(outputs).to_contain_text(f"SASS of line 5: {assembly.count()} of ")
    source.filter(has_text="atomicAdd").click()
    expect(menu).to_have_value("all")
    expect(assembly).to_have_count(1000)


def test_the_occupancy_explorer_stops_at_the_launch_bounds(opened):
    opened.run("%%gpu_kernel\n__global__ __launch_bounds__(128) void bounded() {}")
    outputs = opened.run("nbgpu.views.occupancy(bounded, 96)")
    slide(outputs, "Threads", "ArrowRight", "End")
    expect(outputs).to_contain_text("The dot is 128 threads per block")
    expect(outputs.get_by_role("slider").first).to_have_attribute("aria-valuemax", "128.0")


def test_the_occupancy_explorer_follows_its_controls(notebook):
    outputs = notebook.run("nbgpu.views.occupancy(registers_per_thread=32, info='H100')")
    expect(outputs).to_contain_text("100%, with 8 blocks")
    before = outputs.locator("img").get_attribute("src")
    slide(outputs, "Registers", "ArrowRight")
    expect(outputs).to_contain_text("75%, with 6 blocks and 48 of 64 warps on each SM, limited by registers")
    assert outputs.locator("img").get_attribute("src") != before
    outputs.get_by_label("GPU").select_option("T4")
    expect(outputs).to_contain_text("100%, with 4 blocks and 32 of 32 warps")
    assert_legible_and_inert(outputs)


def test_sliders_redraw_and_show_a_fault_until_it_is_cured(notebook):
    outputs = notebook.run(SLIDERS)
    before = outputs.locator("img").get_attribute("src")
    slide(outputs, "slope", "ArrowRight")
    expect(outputs).to_contain_text("slope=2.5, shift=0")
    after = outputs.locator("img").get_attribute("src")
    assert after != before
    slide(outputs, "shift", "ArrowRight")
    expect(outputs).to_contain_text("OutOfBounds: ramp reads values[64], but values has 64 elements")
    expect(outputs).to_contain_text(HOSTILE)
    assert_legible_and_inert(outputs)
    slide(outputs, "shift", "ArrowLeft")
    expect(outputs.locator("img")).to_have_attribute("src", after)


@pytest.mark.parametrize(
    ("limits", "readouts"), [("1000.0, 1000.01", ["1000.0050", "1000.0051"]), ("0.0, 1e-7", ["5e-08", "5.1e-08"])]
)
def test_a_sliders_readout_resolves_its_range(opened, limits, readouts):
    outputs = opened.run(f"nbgpu.views.sliders(ramp, values, slope=({limits}), shift=0, grid_dim=1, block_dim=64)")
    expect(outputs.locator(".widget-readout")).to_contain_text(readouts[0])
    slide(outputs, "slope", "ArrowRight")
    expect(outputs.locator(".widget-readout")).to_contain_text(readouts[1])
    expect(outputs).to_contain_text(f"slope={readouts[1]}")


def test_after_stop_a_slider_returns_to_its_picture(opened):
    opened.run(ENDLESS)
    outputs = opened.run("nbgpu.views.sliders(endless, values, turns=(0, 2), grid_dim=1, block_dim=1)")
    slide(outputs, "turns", "ArrowRight")
    expect(outputs.locator(".widget-readout")).to_have_text("2")
    opened.page.wait_for_timeout(1500)  # Nothing shows that the launch has begun.
    opened.command("notebook:interrupt-kernel")
    expect(outputs.locator(".widget-readout")).to_have_text("1")
    slide(outputs, "turns", "ArrowLeft")
    expect(outputs).to_contain_text("turns=0")


def test_a_misplaced_range_is_named(opened):
    outputs = opened.run("nbgpu.views.sliders(ramp, values, (0.0, 1.0), 0, grid_dim=1, block_dim=64)")
    expect(outputs).to_contain_text("argument 2, which is given by position")


def test_a_simulation_plays_to_its_end(notebook):
    outputs = notebook.run("nbgpu.views.play(ramp, values, 1.0, 0, frames=4, grid_dim=1, block_dim=64)")
    expect(outputs).to_contain_text("after 0 steps")
    before = outputs.locator("img").get_attribute("src")
    outputs.locator(".widget-play button").first.click()
    expect(outputs).to_contain_text("after 4 steps")
    assert outputs.locator("img").get_attribute("src") != before
    assert_legible_and_inert(outputs)


def test_a_race_shows_both_its_lines(notebook):
    notebook.run(KERNELS.replace("%%gpu_kernel", "%%gpu_kernel -D RACY").replace("reverse", "racy"))
    outputs = notebook.run("racy.simulate(np.arange(64, dtype=np.int32), grid_dim=1, block_dim=64)")
    expect(outputs).to_contain_text("DataRace")
    expect(outputs.locator(".nbgpu").first).to_contain_text(
        re.compile(rf"{re.escape(HOSTILE)}\s*↑ thread .* wrote it.*63 - threadIdx.x\];\s*↑ thread .* reads it", re.S)
    )
    assert_legible_and_inert(outputs)


def test_plain_objects_have_displays(notebook):
    record = f"np.zeros(2, [({HOSTILE!r}, 'f4')])"
    outputs = notebook.run(
        f"device = nbgpu.context()\ndisplay(ramp, ramp.module, device, device.info, device.to_device({record}))"
    )
    expect(outputs.locator(".nbgpu")).to_have_count(5)
    expect(outputs).to_contain_text("<script>")
    assert_legible_and_inert(outputs)


@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize("is_trusted", [True, False])
def test_a_saved_widget_shows_frozen_with_a_new_kernel_or_none(opened, is_trusted, has_kernel):
    for source in ("nbgpu.views.assembly(ramp)", SLIDERS):
        opened.run(source)
    opened.command("docmanager:save")
    name = f"saved_{is_trusted}_{has_kernel}.ipynb"
    opened.write(name, nbformat.read(opened.server.folder / opened.name, 4).cells[-2:])
    if is_trusted:
        opened.server.trust(name)
    opened.command("docmanager:open", path=name, kernelPreference={"shouldStart": has_kernel, "canStart": has_kernel})
    cells = opened.page.locator(".jp-NotebookPanel").nth(1).locator(".jp-Cell")
    expect(cells).to_have_count(2)
    try:
        expect(cells.first.locator(".source")).to_contain_text(HOSTILE)
        expect(cells.first.locator(".assembly")).to_contain_text("st.global")
        expect(cells.last.locator("img")).to_be_visible()
        expect(cells.last).to_contain_text("This view is frozen")
        assert cells.first.locator(".nbgpu style").count() == is_trusted
        assert_legible_and_inert(cells.first)
    finally:
        opened.page.evaluate("jupyterapp.shell.currentWidget.dispose()")


def test_autotune_shows_its_progress_while_it_runs(notebook):
    go_on = notebook.server.folder / "go_on"
    go_on.unlink(missing_ok=True)
    outputs = notebook.start(AUTOTUNE)
    expect(outputs).to_contain_text(re.compile(r"autotune.*[01]/3"))
    go_on.touch()
    expect(outputs.locator(".nbgpu")).to_contain_text("OutOfBounds")
    expect(outputs).not_to_contain_text("candidate/s")  # The bar is wiped.
    assert_legible_and_inert(outputs)


def test_the_memory_map_steps_through_the_phases(notebook):
    outputs = notebook.run("nbgpu.views.memory_map(reverse, values.view(np.int32), grid_dim=1, block_dim=64)")
    expect(outputs.get_by_alt_text("the block writes tile")).to_be_visible()
    slide(outputs, "phase", "ArrowRight")
    expect(outputs.get_by_alt_text("the block reads tile")).to_be_visible()
    expect(outputs.get_by_alt_text("the block writes tile")).to_have_count(0)
    assert_legible_and_inert(outputs)
    expect(outputs.get_by_alt_text("the block writes values")).to_be_visible()
    outputs.get_by_label("array").select_option("tile")
    expect(outputs.get_by_alt_text("the block writes values")).to_have_count(0)


def test_the_memory_map_keeps_its_size_on_a_phone_and_refuses_another_block(opened):
    outputs = opened.run("m = nbgpu.memory_map(reverse, values.view(np.int32), grid_dim=1, block_dim=64); m")
    picture = outputs.get_by_alt_text("the block writes tile")
    width = picture.bounding_box()["width"]
    desktop = opened.page.viewport_size
    opened.page.set_viewport_size({"width": 390, "height": 800})
    try:
        opened.page.wait_for_function("image => image.parentElement.clientWidth < 390", arg=picture.element_handle())
        assert picture.bounding_box()["width"] == width > 32 * 16  # Room for two digits in each of 32 columns.
    finally:
        opened.page.set_viewport_size(desktop)
    expect(opened.run("nbgpu.views.memory_map(m, block=3)")).to_contain_text("holds only block (0, 0, 0)")


def test_a_profile_quotes_the_source_as_text(notebook):
    outputs = notebook.run("nbgpu.profile(reverse, values.view(np.int32), grid_dim=1, block_dim=64)")
    expect(outputs).to_contain_text("<script>")
    assert_legible_and_inert(outputs)
