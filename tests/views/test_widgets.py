import re

import ipywidgets
import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter

import nbgpu
from nbgpu import views
from nbgpu.compiler import disassembler
from nbgpu.views import drawing
from nbgpu.views.live import WIDGET_TYPE
from nbgpu.views.machine_code import AssemblyPanes

SOURCE = """__device__ __noinline__ float triple(float value) { return 3 * value; }
__global__ void mix(const float* input, float* output) {
  float value = input[threadIdx.x];
  value = gpu::warp::shuffle_xor(value, 1);
  output[threadIdx.x] = triple(value) / input[0];
}
__global__ void ramp(const float* input, float* output, float slope, int shift) {
  __shared__ float tile[256];
  tile[threadIdx.x] = input[threadIdx.x];
  __syncthreads();
  output[threadIdx.x + shift] += slope * tile[blockDim.x - 1 - threadIdx.x];
  if (slope > 3 && threadIdx.x == 0) printf("<steep>\\n");
}
template <typename T> __global__ void copy(const T* input, T* output, int count) { output[0] = input[count]; }"""
LAUNCH = {"grid_dim": 1, "block_dim": 4}
ROW = np.zeros(4, np.float32)


@pytest.fixture(scope="module")
def module():
    return nbgpu.compile(SOURCE)


def control(view, description):
    return next(child for child in view.widget.children if child.description.startswith(description))


def lines_of(code, language, opcode):
    return {row.line for row in code.rows(language) if opcode in row.text}


def test_a_view_is_one_output_in_three_forms(device, module):
    view = views.assembly(module.mix)
    bundle, _ = DisplayFormatter().format(view)
    assert bundle.keys() == {"text/plain", "text/html", WIDGET_TYPE}
    assert bundle[WIDGET_TYPE]["model_id"] == view.widget.model_id
    assert re.search(r"// 4: value = gpu::warp::shuffle_xor\(value, 1\);\n(  .*\n)*  shfl", bundle["text/plain"])
    assert bundle["text/html"] == views.assembly(module.mix)._repr_html_()


def test_instructions_belong_to_the_users_own_lines(device, module):
    code = AssemblyPanes(module.mix)
    for ptx, sass, line in [("shfl", "SHFL", 4), ("st.global", "STG", 5), ("mul.f32", "FMUL", 1)]:
        assert lines_of(code, "PTX", ptx) == {line}
        assert lines_of(code, "SASS", sass) - {None} == {line}
    assert not lines_of(code, "PTX", "bar.sync") | lines_of(code, "SASS", "BAR") | lines_of(code, "SASS", "NOP")


def test_only_the_kernels_own_source_is_shown(device, page, module):
    text = page(views.assembly(module.ramp)).text
    assert "void ramp" in text and '"<steep>' in text
    assert "void mix" not in text and "void copy" not in text


def test_bare_ptx_has_no_source_pane(device, page, module):
    text = page(views.assembly(nbgpu.load_ptx(module.mix.ptx).mix, "both")).text
    assert "shfl" in text and "SHFL" in text and "from PTX" not in text


def test_without_the_disassembler_it_says_how_to_get_it(device, page, module, monkeypatch):
    monkeypatch.setattr(disassembler, "find_disassembler", lambda: None)
    for language in ("Both", "SASS"):
        view = views.assembly(module.mix, language)
        assert all('pip install "nvidia-cuda-nvdisasm"' in text for text in (page(view).text, repr(view)))


def test_a_disassembler_that_fails_is_quoted():
    with pytest.raises(nbgpu.DeviceError, match="nvdisasm fatal"):
        disassembler.disassemble(b"not a cubin", "mix")


def test_the_explorer_starts_from_the_kernel(device, page, module, figures):
    view = views.occupancy(module.ramp, threads_per_block=100, shared_mem_bytes=30_001)
    assert [child.value for child in view.widget.children[1:4]] == [100, module.ramp.registers, 31_025]
    assert f"{module.ramp.occupancy(100, 30_001):.0%}, with" in repr(view)
    assert "limited by shared memory" in page(view).text


def test_the_explorer_starts_from_a_tuned_kernels_launch(device, module, figures):
    best = nbgpu.autotune(module.ramp, ROW, ROW + 1, 1, 0, grid_dim=1, block_dim=[(2, 1)], shared_mem_bytes=512).best
    assert [control(views.occupancy(best), name).value for name in ("Threads", "Shared")] == [2, 1536]


def test_the_explorer_follows_its_controls(page, figures):
    view = views.occupancy(info="H100", threads_per_block=128, registers_per_thread=64)
    assert "50%, with 8 blocks and 32 of 64 warps on each SM, limited by registers." in page(view).text
    by_registers = dict(figures[-1].axes[1].lines[0].get_xydata())
    assert [by_registers[count] for count in (32, 64, 128, 255)] == [100, 50, 25, 12.5]
    control(view, "Shared").value = 100 << 10
    assert "with 2 blocks" in page(view).text
    control(view, "GPU").value = "T4"
    assert "no such block fits, limited by shared memory" in page(view).text


@pytest.mark.parametrize("on_device", [False, True])
def test_each_slide_starts_from_the_same_arrays(device, page, module, figures, on_device):
    arrays = [np.arange(4, dtype=np.float32), np.ones(4, np.float32)]
    arrays = [device.to_device(array) for array in arrays] if on_device else arrays
    view = views.sliders(module.ramp, *arrays, slope=(0.0, 4.0), shift=range(-1, 2), **LAUNCH)
    control(view, "slope").value = 4
    assert [list(figure.axes[0].lines[0].get_ydata()) for figure in figures] == [[7, 5, 3, 1], [13, 9, 5, 1]]
    assert "<steep>" in page(view).text
    control(view, "shift").value = 1
    assert "OutOfBounds: ramp reads output[4]" in page(view).text
    assert list(np.asarray(arrays[1])) == [1] * 4


def test_any_control_any_array_and_any_drawing(device, page, module, figures):
    seen, values = [], np.arange(4, dtype=np.float32)
    view = views.sliders(
        module.ramp,
        values,
        output=ROW,
        slope=ipywidgets.FloatLogSlider(1),
        shift=0,
        grid_dim=(1, 1),
        block_dim=[4, 2000],
        show=values,
        draw=lambda _, array: seen.append(list(array)),
    )
    assert seen == [[0, 1, 2, 3]]
    control(view, "block_dim").value = 2000
    assert "LaunchError" in page(view).text


def test_a_first_fault_is_shown_and_a_broken_drawing_too(device, page, module, figures):
    view = views.sliders(module.ramp, ROW, ROW + 1, slope=1.0, shift=(0, 2), draw=lambda *_: 1 / 0, **LAUNCH)
    assert "OutOfBounds" in page(view).text
    control(view, "shift").value = 0
    assert "ZeroDivisionError" in page(view).text


@pytest.mark.parametrize(
    ("array", "expected"), [(np.eye(2), np.eye(2)), (np.full((1, 1, 3), 51, np.uint8), np.full((1, 1, 3), 0.2))]
)
def test_matrices_and_colours_are_images(figures, array, expected):
    drawing.picture(array, None)
    np.testing.assert_allclose(figures[0].axes[0].images[0].get_array(), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda module: views.assembly(module), "needs a kernel"),
        (lambda module: views.assembly(module.copy), "more than one kernel"),
        (lambda module: views.assembly(module.mix, "C"), "language must be"),
        (lambda module: views.occupancy(256), "needs a kernel, or numbers"),
        (lambda module: views.occupancy(threads_per_block=0), "threads_per_block"),
        (lambda module: views.occupancy(module.ramp, shared_mem_bytes=-1), "shared_mem_bytes"),
        (lambda module: views.occupancy(info="TPU"), "no GPU is known"),
        (lambda module: views.sliders(print), "needs a kernel"),
        (lambda module: views.sliders(module.ramp, ROW, ROW, 1.0, 0, **LAUNCH), "a parameter to vary"),
        (lambda module: views.sliders(module.ramp, ROW, ROW, 1.0, shift=(1, 0), **LAUNCH), r"\(low, high\)"),
        (lambda module: views.sliders(module.ramp, ROW, ROW, 1.0, shift=(0, 1, 0), **LAUNCH), r"\(low, high\)"),
        (lambda module: views.sliders(module.ramp, ROW, ROW, 1.0, shift=[], **LAUNCH), "no values"),
        (lambda module: views.sliders(module.ramp, ROW, ROW, 1.0, shfit=(0, 1), **LAUNCH), "shfit"),
        (lambda module: views.sliders(module.copy, ROW, ROW + 1, count=(0, 1), show=ROW + 2, **LAUNCH), "own arrays"),
        (lambda module: views.sliders(module.ramp, ROW, ROW + 1, (0.0, 1.0), 0, **LAUNCH), "argument 3, .* position"),
        (lambda module: views.sliders(module.ramp, ROW, ROW + 1, range(2), shift=[0], **LAUNCH), "argument 3"),
        (lambda module: views.sliders(module.ramp, ROW, 1.0, ROW + 1, shift=[0], **LAUNCH), "output` needs an array"),
        (lambda module: views.memory_map(nbgpu.memory_map(module.mix, ROW, ROW + 1, **LAUNCH), block=3), "only block"),
        (lambda module: views.sliders(module.ramp, ROW + 1, ROW.reshape(2, 2, 1), 1, shift=[0], **LAUNCH), "draw="),
    ],
)
def test_a_wrong_call_is_refused(device, module, call, message):
    with pytest.raises(nbgpu.ArgumentError, match=message):
        call(module)


def test_sliders_find_a_templates_output(device, module, figures):
    views.sliders(module.copy, np.float32([5, 6, 7]), np.zeros(2, np.float32), count=(0, 2), grid_dim=1, block_dim=1)
    assert figures[-1].axes[0].lines[0].get_ydata().tolist() == [6, 0]


def test_sliders_and_the_player_leave_a_modules_variables_alone(simulator, figures):
    module = nbgpu.compile("__device__ int total = 1; __global__ void add(int* y, int step) { *y = total += step; }")
    pictures, launch = [], {"grid_dim": 1, "block_dim": 1, "draw": lambda _, array: pictures.append(array[0])}
    view = views.sliders(module.add, np.zeros(1, np.int32), step=(0, 4), **launch)
    control(view, "step").value = 4
    assert pictures == [3, 5]
    views.play(module.add, np.zeros(1, np.int32), 1, frames=2, **launch)
    assert module.variable("total").to_numpy() == 1


def test_the_explorer_takes_a_block_as_a_launch_does(figures):
    assert "with 2 blocks" in repr(views.occupancy(block_dim=(32, 32), info="H100"))
    with pytest.raises(nbgpu.ArgumentError, match="both"):
        views.occupancy(block_dim=32, threads_per_block=64)


def test_the_explorer_keeps_to_the_launch_bounds(page, figures):
    bounded = nbgpu.compile("__global__ __launch_bounds__(96) void k() {}").k
    threads = control(views.occupancy(bounded), "Threads")
    assert (threads.value, threads.max, max(figures[-1].axes[0].lines[0].get_xdata())) == (96, 96, 96)
    assert "0%, since its __launch_bounds__ allow only 96" in page(views.occupancy(bounded, 128)).text


def test_a_chosen_line_is_counted_and_reached_beyond_the_first_thousand_instructions(page):
    source = "__global__ void k(volatile int* x) {\n#pragma unroll\nfor (int i = 0; i < 1200; i++) *x = i;\n*x;\n}"
    view = views.assembly(nbgpu.compile(source).k)
    assert "ld.volatile" not in page(view).text
    view.widget.children[0].children[1].value = 4
    assert re.search(r"PTX of line 4: 1 of \d,\d+ instructions\s*4\s+ld.volatile", page(view).text)
    assert "frozen" in page(view).text


def test_after_an_interrupt_a_slider_returns_to_its_picture(page, module, figures):
    def draw(_, array):
        if array[0] > 3:
            raise KeyboardInterrupt

    view = views.sliders(module.ramp, ROW + 1, ROW, slope=(0.0, 4.0), shift=0, draw=draw, **LAUNCH)
    slope = control(view, "slope")
    for value, rests_at in [(3, 3), (4, 3), (1, 1)]:
        slope.value = value
        assert slope.value == rests_at and f"slope={rests_at}" in page(view).text
