"""Each ready-made kernel beside its peers, on the same tensors. Needs a GPU, PyTorch and CuPy.

A contest is timed twice. "Call" is the wall time of calls from Python in a row, each with a new result. "GPU" leaves
the host out: the calls are queued behind a kernel that sleeps, and timed by events. The speeds of the host and of the
GPU both drift, so the contenders take short turns, and a result is the median of the ratios within each round.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import cupy
import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from nbgpu import kernels

ROUNDS, ROUND_SECONDS, MOST_CALLS, CYCLES_PER_SECOND = 10, 1e-3, 40, 2e9
FP8 = torch.float8_e4m3fn
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}  # Of the error's norm, over the result's.
ATTENTION_PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


class Contest(NamedTuple):
    title: str
    ours: Callable
    peers: dict[str, Callable]
    reference: Callable | None  # Returns the right result, more precisely than the peers do.
    flops: float = 0
    copy: Callable | None = None  # Moves as many bytes.


def normal(shape, dtype):
    return torch.randn(shape, device="cuda").to(dtype)


def title_of(name, dtype, *details):
    return " ".join([name, str(dtype).removeprefix("torch."), *map(str, details)])


def one_array(name, shape, dtype):
    x = normal(shape, dtype)
    peer = {
        "sum": torch.sum,
        "prefix_sum": lambda x: x.ravel().cumsum(0),
        "transpose": lambda x: x.T.contiguous(),
        "softmax": lambda x: x.softmax(-1),
        "layer_norm": lambda x: functional.layer_norm(x, shape[-1:]),
    }[name]
    peers = {"PyTorch": functools.partial(peer, x)}
    if name in ("sum", "prefix_sum") and dtype != torch.bfloat16:
        peers["CuPy"] = getattr(cupy.asarray(x), name.replace("prefix_sum", "cumsum"))
    ours, copy = functools.partial(getattr(kernels, name), x), None if name == "sum" else x.clone
    return Contest(title_of(name, dtype, shape), ours, peers, lambda: peer(x.double()), copy=copy)


def random_uniform(shape, dtype):
    peers = {"PyTorch": functools.partial(torch.rand, shape, dtype=dtype, device="cuda")}
    ours = functools.partial(kernels.random_uniform, shape, 1, dtype)
    return Contest(title_of("random_uniform", dtype, shape), ours, peers, None)


def matmul(dtype, m, n, k, layout="NN", batch=()):
    """In `layout`, T marks an operand that is a transposed view."""
    a, b = (
        normal((*batch, columns, rows), dtype).mT if letter == "T" else normal((*batch, rows, columns), dtype)
        for letter, (rows, columns) in zip(layout, [(m, k), (k, n)])
    )
    ours, peer = functools.partial(kernels.matmul, a, b), functools.partial(torch.matmul, a, b)
    if dtype == FP8:
        scales = {name: torch.ones((), device="cuda") for name in ("scale_a", "scale_b")}
        ours = functools.partial(ours, **scales)
        peer = functools.partial(torch._scaled_mm, a, b, **scales, out_dtype=torch.bfloat16)
    title = title_of("matmul", dtype, " x ".join(map(str, (*batch, m, n, k))), layout)
    return Contest(title, ours, {"cuBLAS": peer}, lambda: a.double() @ b.double(), 2 * math.prod(batch) * m * n * k)


def attention(dtype, batch, heads, key_heads, queries, keys, width, causal):
    q = normal((batch, heads, queries, width), dtype)
    k, v = (normal((batch, key_heads, keys, width), dtype) for _ in range(2))
    theirs = functools.partial(functional.scaled_dot_product_attention, is_causal=causal, enable_gqa=heads != key_heads)
    flops = 4 * batch * heads * queries * keys * width / (2 if causal else 1)
    title = title_of(
        "attention", dtype, f"{batch} x {heads}/{key_heads} x {queries}/{keys} x {width}", "causal" * causal
    )

    def reference():
        wide = (x.float().repeat_interleave(heads // x.shape[1], 1) for x in (q, k, v))
        return functional.scaled_dot_product_attention(*wide, is_causal=causal)

    peers = dict.fromkeys(ATTENTION_PEERS, functools.partial(theirs, q, k, v))
    return Contest(title, functools.partial(kernels.attention, q, k, v, causal=causal), peers, reference, flops)


def setting(name):
    return sdpa_kernel(ATTENTION_PEERS[name]) if name in ATTENTION_PEERS else contextlib.nullcontext()


def prepare(contests):
    """Compiles our kernels side by side, checks their results, and drops the peers that refuse a shape."""
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda contest: contest.ours().shape, contests))
    for contest in contests:
        result = torch.from_dlpack(contest.ours())
        if contest.reference:
            expected = contest.reference().to(result.dtype).double()
            assert (result - expected).norm() <= TOLERANCES[result.dtype] * expected.norm(), contest.title
        else:
            assert 0 <= result.min() <= result.max() < 1, contest.title
        for name, call in list(contest.peers.items()):
            try:
                with setting(name):
                    call()
            except RuntimeError:
                del contest.peers[name]
    torch.cuda.synchronize()
    return contests


def seconds_per_call(call, count):
    """Returns the wall time, and the GPU's."""
    call()  # The last contender has left its own code and data in the caches.
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(count):
        call()
    queued = time.perf_counter()
    torch.cuda.synchronize()
    ended = time.perf_counter()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int((1.3 * (queued - began) + 5e-5) * CYCLES_PER_SECOND))
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return (ended - began) / count, start.elapsed_time(end) / 1e3 / count


def time_in_turns(calls, round_seconds):
    """Returns each call's times, with a row for each round, and columns as `seconds_per_call` gives them."""
    times, counts = {name: [] for name in calls}, {}
    for name, call in calls.items():
        with setting(name):
            counts[name] = min(math.ceil(round_seconds / seconds_per_call(call, 2)[1]), MOST_CALLS)
    for order in [list, reversed] * (ROUNDS // 2):  # Each goes first equally often.
        for name in order(calls):
            with setting(name):
                times[name].append(seconds_per_call(calls[name], counts[name]))
    return {name: np.array(rounds) for name, rounds in times.items()}


def run(contest, round_seconds=ROUND_SECONDS):
    """Prints our speed over the fastest peer's, by call and on the GPU, and returns both."""
    calls = {"nbgpu": contest.ours, **contest.peers, **({"copy": contest.copy} if contest.copy else {})}
    times = time_in_turns(calls, round_seconds)
    ratios = {name: np.median(rounds / times["nbgpu"], axis=0) for name, rounds in times.items()}
    ours, parts, speeds = np.median(times["nbgpu"], axis=0), [], []
    for index, label in enumerate(["call", "GPU"]):
        speed, peer = min((ratios[name][index], name) for name in contest.peers)
        speeds.append(speed)
        parts.append(f"{label} {1e6 * ours[index]:7.1f} µs {speed:5.2f}x {peer:7}")
    parts += [f"{contest.flops / ours[1] / 1e12:6.1f} TFLOP/s"] if contest.flops else []
    parts += [f"{ratios['copy'][1]:6.2f} of a copy"] if contest.copy else []
    print(f"  {contest.title:62}", *parts, flush=True)
    return speeds
