import ml_dtypes
import numpy as np
import pytest

import nbgpu
from tests.lines import python_line_with

triton = pytest.importorskip("triton")
tl = triton.language


def line_of(kernel, text):
    return python_line_with(kernel.fn, text)


@triton.jit
def load_block(pointer, offsets, count, MASKED: tl.constexpr):
    return tl.load(pointer + offsets, mask=offsets < count if MASKED else None)


@triton.jit
def add(x, y, count, factor=1.0, BLOCK: tl.constexpr = 128, MASKED: tl.constexpr = True):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = load_block(x, offsets, count, MASKED)
    tl.store(y + offsets, tl.load(y + offsets, mask=offsets < count) + factor * values, mask=offsets < count)


@triton.jit
def matmul(a, b, c, shape, a_strides, b_strides, TILE: tl.constexpr):
    rows, columns, depth = shape
    down = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    across = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, TILE):
        inner = start + tl.arange(0, TILE)
        left = tl.load(
            a + down * a_strides[0] + inner[None, :] * a_strides[1], (down < rows) & (inner[None, :] < depth), 0
        )
        right = tl.load(
            b + inner[:, None] * b_strides[0] + across * b_strides[1], (inner[:, None] < depth) & (across < columns), 0
        )
        sums = tl.dot(left, right, sums)
    tl.store(c + down * columns + across, sums, (down < rows) & (across < columns))


@triton.jit
def total(x, result, BLOCK: tl.constexpr):
    part = tl.sum(tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)))
    tl.store(result, tl.load(result) + part)


wrapped_add = nbgpu.wrap(add)


@pytest.mark.parametrize("count", [1, 1000, 1024])
def test_each_size_gets_the_code_that_suits_it(device, count):
    """Triton turns a 1 into a constant, and loads vectors where 16 divides the size."""
    x, y = np.arange(count, dtype=np.float32), np.ones(count, np.float32)
    wrapped_add(x, y, count, factor=2.0, BLOCK=512, grid_dim=2)
    np.testing.assert_array_equal(y, 1 + 2 * x)


def test_a_slice_that_is_not_aligned_gets_its_own_code(device):
    x, y = device.to_device(np.arange(1025, dtype=np.float32)), device.to_device(np.zeros(1024, np.float32))
    wrapped_add(x[:1024], y, 1024, BLOCK=512, grid_dim=2)
    wrapped_add(x[1:], y, 1024, BLOCK=512, grid_dim=2)
    np.testing.assert_array_equal(y.to_numpy(), 2 * np.arange(1024) + 1)


def test_a_repeated_launch_takes_its_own_values(device):
    expected = np.zeros(2000, np.float32)
    y = device.to_device(expected)
    for count, factor, block in [(700, 1.0, 512), (900, 3.0, 512), (1, 5.0, 512), (1999, 2.0, 512), (0, 1.0, 512)]:
        x = np.arange(2000, dtype=np.float32) + count
        wrapped_add[(triton.cdiv(count, block),)](device.to_device(x), y=y, factor=factor, count=count, BLOCK=block)
        expected[:count] += factor * x[:count]
    np.testing.assert_array_equal(y.to_numpy(), expected)


def test_tritons_own_launch_works_and_inputs_may_be_read_only(device):
    x, y = np.arange(1000, dtype=np.float32), np.zeros(1000, np.float32)
    x.flags.writeable = False
    wrapped_add[lambda meta: (triton.cdiv(meta["count"], meta["BLOCK"]),)](x, y, 1000, BLOCK=512)
    np.testing.assert_array_equal(y, x)
    with pytest.raises(nbgpu.ArgumentError, match="read-only"):
        wrapped_add(y, x, 1000, BLOCK=512, grid_dim=2)


def test_strided_arrays_keep_their_layout(device):
    random = np.random.default_rng(0)
    a = random.integers(-3, 4, (40, 70)).astype(ml_dtypes.bfloat16)[:, :50]
    b = random.integers(-3, 4, (33, 50)).astype(ml_dtypes.bfloat16).T
    c = np.zeros((40, 33), np.float32)
    nbgpu.wrap(matmul)(a, b, c, (40, 33, 50), (70, 1), (1, 50), TILE=32, num_warps=2, grid_dim=(2, 2))
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))


def test_a_missing_mask_is_named_in_pythons_lines(checking_device):
    x, y = np.zeros(1000, np.float32), np.zeros(1000, np.float32)
    with pytest.raises(nbgpu.OutOfBounds) as caught:
        wrapped_add(x, y, 1000, MASKED=False, grid_dim=8)
    assert str(caught.value).splitlines() == [
        "add reads x[1000], but x has 1000 elements",
        f"  test_triton.py, line {line_of(load_block, 'tl.load')}:   "
        "return tl.load(pointer + offsets, mask=offsets < count if MASKED else None)",
        f"  called from test_triton.py, line {line_of(add, 'load_block')}:   "
        "values = load_block(x, offsets, count, MASKED)",
        "  thread 104 of program (7, 0, 0), and 23 more",
        "  Keep it in bounds with a mask, such as `mask=offsets < n`, and check the strides.",
    ]
    assert caught.value.line == line_of(load_block, "tl.load")


def test_a_race_between_programs_gets_tritons_cure(device):
    with pytest.raises(nbgpu.DataRace, match=r"(?s)race on result\[0\].*tl\.atomic_add.*`# race: ok`") as caught:
        nbgpu.wrap(total).simulate(np.ones(64, np.float32), np.zeros(1, np.float32), BLOCK=32, num_warps=1, grid_dim=2)
    assert caught.value.line == line_of(total, "tl.store")


def test_profile_counts_by_pythons_lines(simulator):
    x, y = np.ones(1024, np.float32), np.ones(1024, np.float32)
    report = str(nbgpu.profile(wrapped_add, x, y, 1024, BLOCK=512, grid_dim=2))
    assert "tl.store(y + offsets" in report
    np.testing.assert_array_equal(y, 1)


def test_decorators_supply_their_constants(device):
    pruning = {"early_config_prune": lambda configurations, positional, **named: configurations[1:]}
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 512)], ["count"], pruning)(
        triton.heuristics({"factor": lambda named: float(named["count"])})(add)
    )
    x, y = np.ones(1000, np.float32), np.zeros(1000, np.float32)
    nbgpu.wrap(tuned)(x, y, 1000, grid_dim=2)
    np.testing.assert_array_equal(y, 1000)


def test_reinterpreted_arrays_and_options_that_are_dicts(device):
    torch = pytest.importorskip("torch")
    x, y = torch.arange(100.0), torch.ones(100)
    as_floats = triton.reinterpret(x.view(torch.int32), tl.float32)
    wrapped_add(as_floats, y, 100, extern_libs={}, grid_dim=1)
    assert torch.equal(y, x + 1)


def test_mistakes_are_our_errors(simulator):
    x = np.zeros(8, np.float32)
    with pytest.raises(nbgpu.ArgumentError, match="Did you mean BLOCK"):
        wrapped_add(x, x, 8, BLOCKS=8, grid_dim=1)
    with pytest.raises(nbgpu.CompileError, match="power of 2") as caught:
        wrapped_add(x, x, 8, BLOCK=100, grid_dim=1)
    assert caught.value.line == line_of(add, "tl.arange")
    with pytest.raises(nbgpu.ArgumentError, match="Launch it first"):
        _ = nbgpu.wrap(add).ptx
    with pytest.raises(nbgpu.ArgumentError, match=r"nbgpu\.wrap"):
        nbgpu.profile(add, x, x, 8, grid_dim=1)
    with pytest.raises(nbgpu.ArgumentError, match="wrap needs"):
        nbgpu.wrap(line_of)


def test_load_ptx_follows_the_lines_to_their_source(checking_device):
    x = np.zeros(8, np.float32)
    kernel = nbgpu.wrap(total)
    kernel(np.zeros(32, np.float32), x, BLOCK=32, num_warps=1, grid_dim=1)
    with pytest.raises(nbgpu.OutOfBounds, match=r"test_triton\.py, line \d+: +part = tl\.sum") as caught:
        nbgpu.load_ptx(kernel.ptx).total(x, x.copy(), None, None, grid_dim=1, block_dim=32)
    assert caught.value.line == line_of(total, "tl.sum")
    arguments = (np.zeros(32, np.float32), x, None, None)
    assert "tl.sum(" in str(nbgpu.profile(nbgpu.load_ptx(kernel.ptx).total, *arguments, grid_dim=1, block_dim=32))


@triton.jit
def count_and_broadcast(counter, copies, BLOCK: tl.constexpr):
    old = tl.load(counter)
    tl.store(counter, old + 1)
    tl.store(copies + tl.arange(0, BLOCK), old)


@pytest.mark.parametrize("block", [1, 16, 64])
def test_threads_that_load_the_same_element_and_drop_it_do_not_race(device, block):
    y = np.ones(block, np.float32)
    wrapped_add.simulate(y.copy(), y, block, BLOCK=block, num_warps=4, grid_dim=1)
    wrapped_add.simulate(y, y, block, BLOCK=block, num_warps=4, grid_dim=1)
    np.testing.assert_array_equal(y, 4)


def test_they_do_race_if_they_use_it(device):
    with pytest.raises(nbgpu.DataRace, match=r"race on counter\[0\]"):
        nbgpu.wrap(count_and_broadcast).simulate(np.zeros(1, np.int32), np.zeros(128, np.int32), BLOCK=128, grid_dim=1)


@triton.jit
def show_sines(x):
    offsets = tl.arange(0, 32)
    sines = tl.sin(tl.load(x + offsets))
    tl.store(x + offsets, sines)
    tl.device_print("sine", sines)


def test_printing_and_the_sines_of_large_numbers_use_local_memory(device, capsys):
    angles = np.float32(3.0) ** np.arange(32, dtype=np.float32)
    nbgpu.wrap(show_sines)(sines := angles.copy(), num_warps=1, grid_dim=1)
    np.testing.assert_allclose(sines, np.sin(angles.astype(np.float64)), atol=1e-6)
    assert "pid (0, 0, 0) idx ( 1) sine: 0.141120" in capsys.readouterr().out.splitlines()
