import gc

import ml_dtypes
import numpy as np
import pytest

import nbgpu
from nbgpu.runtime.interop import exchange

torch = pytest.importorskip("torch")
ONE = {"grid_dim": 1, "block_dim": 32}
SLEEP_CYCLES = 60_000_000


@pytest.fixture
def place(device):
    """Where the device's own tensors live."""
    return "cuda" if device.api == "cuda" else "cpu"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn", "int64"])
def test_tensors_go_in(kernels, place, dtype):
    for where in {place, "cpu"}:
        x = torch.arange(4.0, device=where).to(getattr(torch, dtype))
        y = torch.zeros_like(x)
        for _ in range(2):
            kernels.twice(x, y, 4, **ONE)
            kernels.twice(y, y, 3, **ONE)
        assert y.float().tolist() == [0, 4, 8, 6]


@pytest.mark.skipif(not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="needs a newer PyTorch")
def test_a_tensor_is_read_natively_only_if_it_is_plain(place):
    whole, written = torch.zeros(4, 6, 8, device=place), []
    if whole.data_ptr() < exchange.LOWEST_ADDRESS:
        pytest.skip("this Python's heap lies where freed tensors seem to")
    extract = exchange.native_extractor(whole, lambda tensor: None, lambda tensors: written.append(id(*tensors)))
    key = exchange.native_layout_key(whole, lambda tensor: None)
    plain = [
        whole,
        whole[1:3],
        whole[2, 3, 1:],
        whole[1, 1, 1],
        whole[:1, :1],
        whole.view(torch.int8),
        whole.bfloat16(),
    ]
    assert [extract(tensor)[1:] for tensor in plain] == [(tensor.data_ptr(), tensor.nbytes) for tensor in plain]
    assert written == [*map(id, plain)]
    assert len({extract(tensor)[0] for tensor in [*plain, whole.half(), whole.int(), whole.to(torch.uint8)]}) == 6
    strided = [whole.mT, whole[:, 1:], whole[..., :1].expand(4, 6, 8)]
    odd = [whole.cfloat().conj(), whole[0, 0, :1].cfloat().conj().imag, whole.to_sparse(), whole.to("meta")]
    assert [*map(extract, strided + odd), *map(key, odd)] == [None] * 11
    assert len({*map(key, [*plain, *strided, whole[2, 3, :7]])}) == 11
    assert key(whole[1]) == key(whole[2])


def test_a_strided_tensor_is_refused_wherever_it_lives(kernels, place):
    for where in {place, "cpu"}:
        x = torch.arange(4.0, device=where).reshape(2, 2)
        kernels.twice(x, torch.zeros_like(x), 4, **ONE)
        with pytest.raises(nbgpu.ArgumentError, match=r"(?s)from` is an? .*not contiguous.*\.contiguous\(\)"):
            kernels.twice(x.T, torch.zeros_like(x), 4, **ONE)


def test_a_tensor_with_no_memory_is_refused_by_name(kernels, device, place):
    from torch._subclasses import FakeTensorMode

    out, freed = torch.zeros(4, device=place), torch.zeros(8, device=place)
    for _ in range(3):
        kernels.twice(freed[4:], out, 4, **ONE)
    parts = freed[4:], freed[:4]
    freed.untyped_storage().resize_(0)
    with FakeTensorMode():
        fake = torch.zeros(4, device=place)
    for use in (lambda x: kernels.twice(x, out, 4, **ONE), device.to_device, nbgpu.kernels.sum):
        for tensor, words in [(fake, "no memory of its own"), *((part, "freed") for part in parts)]:
            with pytest.raises(nbgpu.ArgumentError, match=words):
                use(tensor)
        for transform in (torch.vmap, torch.func.grad, torch.func.functionalize):
            with pytest.raises(nbgpu.ArgumentError, match="no memory of its own"):
                transform(use)(torch.zeros(2, 4, device=place))


def test_a_distributed_tensor_is_refused_and_its_cure_works(kernels, simulator):
    tensors = pytest.importorskip("torch.distributed.tensor")
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        x = tensors.DTensor.from_local(torch.ones(4), tensors.init_device_mesh("cpu", (1,)))
        with pytest.raises(nbgpu.ArgumentError, match=r"to_local\(\)"):
            kernels.twice(x, x, 4, **ONE)
        kernels.twice(x.to_local(), x.to_local(), 4, **ONE)
        assert x.to_local().tolist() == [2] * 4
    finally:
        torch.distributed.destroy_process_group()


def test_autograd_hears_of_a_write_through_a_cast_from_const(kernel_from, place):
    for _ in range(3):
        saved = torch.ones(32, device=place, requires_grad=True).exp()
        kernel_from("__global__ void k(const float* x) { ((float*)x)[threadIdx.x] = 0; }")(saved, **ONE)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.sum().backward()


@pytest.mark.parametrize("dtype", [np.float32, np.bool_, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_buffers_go_out_with_no_copy_and_stay_alive(device, place, dtype):
    buffer = device.to_device(np.zeros((2, 3), dtype))
    tensor = torch.from_dlpack(buffer[1])
    buffer[1, 2] = 1
    del buffer
    device.empty_cache()
    device.to_device(np.zeros((2, 3), dtype))
    assert (tensor.device.type, tensor.float().tolist()) == (place, [0, 0, 1])
    assert device.to_device(tensor).to_numpy().tobytes() == np.array([0, 0, 1], dtype).tobytes()


def test_views_whose_memory_holds_other_values_are_refused(kernels, place):
    out = torch.zeros(1, device=place)
    kernels.twice(out, out, 1, **ONE)
    with pytest.raises(nbgpu.ArgumentError, match=r"`const float\* from` is a lazily"):
        kernels.twice(torch.tensor([1j], device=place).conj().imag, out, 1, **ONE)


def test_a_kernel_works_in_an_autograd_function(kernels, place):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            y = torch.empty_like(x)
            kernels.twice(x, y, x.numel(), **ONE)
            return y

        @staticmethod
        def backward(context, gradient):
            return Twice.apply(gradient.contiguous())

    x = torch.arange(5.0, device=place, requires_grad=True)
    (Twice.apply(x) ** 2).sum().backward()
    assert x.grad.tolist() == [0, 8, 16, 24, 32]


@pytest.mark.parametrize("how", ["launch", "copy"])
def test_writing_to_a_saved_tensor_is_never_silent(kernels, device, place, how):
    for _ in range(3):  # The later launches take the fast path.
        x = torch.ones(4, device=place, requires_grad=True)
        saved = x.exp()
        kernels.twice(x, saved, 4, **ONE) if how == "launch" else device.enqueue_copy(saved, np.ones(4, np.float32))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.sum().backward()


def test_a_custom_op_under_torch_compile(kernels, place):
    @torch.library.custom_op("nbgpu_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        y = torch.empty_like(x)
        kernels.twice(x, y, x.numel(), **ONE)
        return y

    twice.register_fake(torch.empty_like)
    # The default back end would need a C++ compiler on the CPU.
    function = torch.compile(
        lambda x: twice(x + 1) * 3, fullgraph=True, backend="inductor" if place == "cuda" else "aot_eager"
    )
    assert function(torch.arange(3.0, device=place)).tolist() == [6, 12, 18]


def test_what_a_gpu_cannot_take_is_refused_by_name(kernels, gpu):
    x = torch.ones(4, device="cuda")
    kernels.twice(x, x, 4, **ONE)
    with pytest.raises(
        nbgpu.ArgumentError, match=r"(?s)from` is a device array that is not contiguous.*\.contiguous\(\)"
    ):
        kernels.twice(x[:1].expand(4), x, 4, **ONE)
    with pytest.raises(nbgpu.OutOfBounds, match=r"from\[3\], but from has 3"):
        kernels.twice(x[:3], x, 4, **ONE)
    with pytest.raises(nbgpu.ArgumentError, match="on cuda:0, but the launch is on sim"):
        nbgpu.DeviceContext("sim").enqueue_function(kernels.twice, x, x, 4, **ONE)
    kernels.twice.simulate(x[3:], x[3:], 1, **ONE)
    assert x.tolist() == [4, 4, 4, 4]


def test_pointers_to_tensors_raise_no_false_alarm(kernels, gpu):
    rows = [torch.full((size,), float(size), device="cuda") for size in (2, 5000, 3_000_000, 7)]
    out = np.zeros(4, np.float32)
    kernels.gather(np.array([row.data_ptr() for row in rows]), out, grid_dim=1, block_dim=4)
    assert out.tolist() == [2, 5000, 3_000_000, 7]


@pytest.mark.parametrize("through", ["its stream", "our stream", "a buffer"])
def test_launches_keep_their_place_among_a_side_streams_work(kernels, gpu, disorder, monkeypatch, through):
    ours, buffer = gpu.create_stream() if through == "our stream" else None, gpu.to_device(np.zeros(32, np.float32))

    def result():
        x, y = torch.zeros(32, device="cuda"), torch.zeros(32, device="cuda")
        gpu.enqueue_memset(buffer)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(SLEEP_CYCLES)
            x += 1
            kernels.slow_copy(x, buffer if through == "a buffer" else y, **ONE, stream=ours, check="never")
            return float(buffer[0] if through == "a buffer" else y[0])

    assert [result(), result()] == [1, 1]
    disorder()
    if through == "its stream":
        monkeypatch.setattr("nbgpu.runtime.interop.stream_order.Route.run", lambda self, step, code=None: step(0))
    assert result() == 0


def test_a_repeat_follows_the_current_stream_and_tells_autograd(kernels, gpu):
    torch.cuda.synchronize()  # The tests that take the ordering out leave writes to freed tensors under way.
    x, y, side = torch.zeros(32, device="cuda"), torch.zeros(32, device="cuda"), torch.cuda.Stream()
    for number, stream in enumerate([torch.cuda.default_stream(), side] * 2, 1):
        with torch.cuda.stream(stream):
            for _ in range(200):  # Enough for a graph.
                kernels.twice(x, y, 32, **ONE)
            torch.cuda._sleep(SLEEP_CYCLES)
            x += 1
            versions = x._version, y._version + 1
            kernels.twice(x, y, 32, **ONE)
            assert (x._version, y._version, float(y[0])) == (*versions, 2 * number)


def test_an_exported_buffer_is_ready_on_the_consumers_stream(kernels, gpu, disorder):
    def result(convert):
        ones, buffer = (gpu.to_device(np.full(32, value, np.float32)) for value in (1, 0))
        gpu.synchronize()
        kernels.slow_copy(ones, buffer, **ONE, check="never")
        with torch.cuda.stream(torch.cuda.Stream()):
            return float(convert(buffer).sum())

    assert [result(torch.from_dlpack), result(lambda buffer: torch.as_tensor(buffer, device="cuda"))] == [32, 32]
    disorder()
    assert result(torch.from_dlpack) == 0


def test_pytorchs_graph_capture_records_the_launch(gpu):
    kernel = nbgpu.compile(
        "__global__ void add(const float* from, float* to) { to[threadIdx.x] += from[threadIdx.x]; }"
    ).add
    ones, total, graph = gpu.to_device(np.ones(32, np.float32)), torch.zeros(32, device="cuda"), torch.cuda.CUDAGraph()
    gpu.check, litter = "always", [gpu.to_device([1])]
    with torch.cuda.graph(graph):
        litter.clear()
        gpu.enqueue_create_buffer(1, np.int8)
        kernel(ones, total, **ONE)
        kernel(total, total, **ONE)
    del kernel, ones
    gc.collect()
    gpu.empty_cache()
    for _ in range(2):
        graph.replay()
    assert total[0] == 6


def test_pytorchs_graph_holds_work_on_buffers_alone(gpu):
    bump = nbgpu.compile("__global__ void bump(float* x) { x[threadIdx.x] += 1; }").bump
    total, copy, graph = *(gpu.to_device(np.zeros(32, np.float32)) for _ in range(2)), torch.cuda.CUDAGraph()
    for _ in range(5):  # Until it takes its quickest path.
        bump(total, **ONE)
    with torch.cuda.graph(graph):
        bump(total, **ONE)
        gpu.enqueue_copy(copy, total)
    for _ in range(3):
        graph.replay()
    assert (total[0], copy[0]) == (8, 8)


def test_library_kernels_take_tensors(device, place):
    x = torch.arange(12.0, device=place).reshape(3, 4)
    result = nbgpu.kernels.softmax(x)
    assert isinstance(result, nbgpu.DeviceBuffer if place == "cuda" else np.ndarray)
    torch.testing.assert_close(torch.from_dlpack(result), x.softmax(-1))
    assert np.asarray(nbgpu.kernels.transpose(x)).tolist() == x.T.tolist()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (nbgpu.kernels.sum, torch.sum),
        (nbgpu.kernels.prefix_sum, lambda x: x.cumsum(0)),
        (lambda x: nbgpu.kernels.matmul(x, x), lambda x: x @ x),
    ],
)
def test_pytorchs_graph_holds_every_step_of_a_library_kernel(gpu, ours, theirs):
    x, graph = torch.ones(100_000, device="cuda"), torch.cuda.CUDAGraph()
    ours(x)
    with torch.cuda.graph(graph):
        result = ours(x)
    for value in (2, 3):
        x.fill_(value)
        graph.replay()
        torch.cuda.synchronize()
        np.testing.assert_array_equal(result.to_numpy(), theirs(x).cpu().numpy())


@pytest.mark.parametrize(("name", "same"), [("float32", np.float32), ("bfloat16", ml_dtypes.bfloat16)])
def test_its_types_serve_wherever_numpys_do(device, kernels, name, same):
    assert kernels.twice[getattr(torch, name)] is kernels.twice[same]
    assert device.enqueue_create_buffer(3, getattr(torch, name)).dtype == same
    with pytest.raises(nbgpu.ArgumentError, match=r"torch\.qint8"):
        device.enqueue_create_buffer(3, torch.qint8)


def test_a_tensor_parameter_takes_any_strides_where_they_lie(kernels, device, place):
    for _ in range(3):
        x, y = torch.arange(60.0, device=place).reshape(6, 10), torch.zeros(10, 6, device=place)
        expected, version = y.clone(), y._version
        for source in (x[1:4, ::2], x.T[:3, 1:], x[2, :5].expand(3, 5)):
            kernels.add_to(source, y[::2, 2:5].T, 0, **ONE)
            expected[::2, 2:5] += source.T
        assert torch.equal(y, expected) and y._version > version
    nbgpu.bench(kernels.add_to, x.T[:3, 1:], y[::2, 2:5].T, 0, **ONE)
    kernels.add_to.simulate(x.T[:3, 1:], y[::2, 2:5].T, 0, **ONE)
    expected[::2, 2:5] += x[1:, :3]
    assert torch.equal(y, expected)
    if device.check != "never":
        with pytest.raises(nbgpu.OutOfBounds, match=r"reads from\(0, 5\), but from has shape \(3, 5\)"):
            kernels.add_to(x[1:4, :5], y[::2, 2:5].T, 1, **ONE)
            device.synchronize()


def test_a_pointer_into_a_tensor(kernels, place):
    x = torch.arange(6.0, device=place)
    for offset in (4, 3, 2):
        kernels.twice(nbgpu.pointer(x, offset), nbgpu.pointer(x, offset - 2), 1, **ONE)
    assert x.tolist() == [16, 6, 8, 3, 4, 5]
