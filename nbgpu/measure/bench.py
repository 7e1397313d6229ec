"""Times kernels and Python calls."""

import contextlib
import dataclasses
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nbgpu.dtypes import Array
from nbgpu.errors import ArgumentError, KernelFault, Unsupported, entry_point
from nbgpu.info.facts import Flops
from nbgpu.measure import counts
from nbgpu.measure.arguments import array_of
from nbgpu.measure.profiling.report import Detail, Profile
from nbgpu.measure.replay import CallReplay, KernelReplay, Replay
from nbgpu.measure.stopwatch import ONE_AT_A_TIME, Samples, check_runs, time_runs
from nbgpu.measure.timings import Benchmark, Timing
from nbgpu.runtime.arguments.packing import split_keywords
from nbgpu.runtime.context import DeviceContext, context
from nbgpu.runtime.device_array import DeviceArray
from nbgpu.runtime.kernel import Kernel
from nbgpu.wording import describe

Amount = float | Callable[[Any], float] | None
PRECISIONS = {"float64": "fp64", "complex128": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
PRECISIONS |= {"float8_e4m3fn": "fp8", "float8_e5m2": "fp8"}
# Beyond these, counting would take much longer than timing.
COUNTED_BYTES, COUNTED_MS = 256 << 20, 1.0


class Contestant(NamedTuple):
    function: Callable[..., object]
    args: Sequence[Any]
    named: Mapping[str, Any]


@entry_point
def bench(
    kernel: Any,
    /,
    *args: Any,
    sizes: Iterable[Any] | None = None,
    bytes_moved: Amount = None,
    flops: Amount = None,
    precision: str | None = None,
    count: bool | None = None,
    cold: bool = True,
    runs: int | None = None,
    **named: Any,
) -> Benchmark:
    """Times a launch on the GPU, and leaves its arguments unchanged. Without a GPU it estimates the time, and says so.

    `kernel` may also be a Python function, a `functools.partial` of either with arguments of its own, or a list or a
    dict of these to compare. With `sizes`, it is a function that takes a size and returns any of the above.
    `bytes_moved` and `flops` are numbers, or functions of the size; `count` has `profile` count them instead.
    """
    check_runs(runs)
    if precision not in (None, *Flops._fields):
        raise ArgumentError(f"precision must be one of {', '.join(Flops._fields)}, but got {precision!r}")
    device, rows = context(), []
    is_timed, peaks = device.backend.can_time, device.info.flops
    for size in [None] if sizes is None else _sizes(kernel, sizes):
        moved, operations = _amount("bytes_moved", bytes_moved, size), _amount("flops", flops, size)
        subjects = _named(kernel if sizes is None else kernel(size))
        for name, subject in subjects.items():
            contestant = _bind(subject, args, named, is_alone=len(subjects) == 1)
            report = None if is_timed else _estimate(contestant)
            # To check every block of a large launch would take the simulator minutes.
            is_too_large = report is not None and report.is_sampled
            samples = Samples() if is_too_large else _run(device, contestant, [*args, *named.values()], cold, runs)
            arrays = _arrays_in([*contestant.args, *contestant.named.values(), *args, *named.values()])
            kind = precision or next(filter(None, (PRECISIONS.get(array.dtype.name) for array in arrays)), "fp32")
            row = Timing(name, size, *samples, moved, operations, False, kind, device.info.peak_bandwidth)
            row = dataclasses.replace(
                row,
                peak_tflops=getattr(peaks, kind, None),
                estimate=report.estimate if report else None,
                is_sampled=is_too_large,
            )
            if row.median_ms and moved is operations is None and isinstance(contestant.function, Kernel):
                total_bytes = sum(array.nbytes for array in arrays)
                if count or (count is None and total_bytes <= COUNTED_BYTES and row.median_ms <= COUNTED_MS):
                    row = counts.with_rates(
                        row, contestant.function, contestant.args, contestant.named, must=bool(count)
                    )
            rows.append(row)
    return Benchmark(tuple(rows), device.info.name if is_timed else None, bool(cold), device.info.model)


def _estimate(contestant: Contestant) -> Profile | None:
    """A Python function has no estimate. Nor has a launch that goes wrong: the checked run will say how."""
    function, args, named = contestant
    with contextlib.suppress(KernelFault, Unsupported):
        return counts.profile_of(function, args, named, Detail.ESTIMATE) if isinstance(function, Kernel) else None
    return None


def _arrays_in(values: list[Any]) -> list[Array | DeviceArray]:
    distinct = {id(value): value for value in values}
    return [array for array in map(array_of, distinct.values()) if array is not None]


def _run(device: DeviceContext, contestant: Contestant, shared: list[Any], cold: bool, runs: int | None) -> Samples:
    function, args, named = contestant
    work: Replay
    with ONE_AT_A_TIME:
        if isinstance(function, Kernel):
            work = KernelReplay(device, function, args, named)
        else:
            own = {name: value for name, value in named.items() if name != "stream" or _takes(function, name)}
            work = CallReplay(device, function, args, own, shared, named.get("stream"))
        with work:
            work.check()
            return time_runs(work, cold, runs) if device.backend.can_time else Samples()


def _sizes(maker: Any, sizes: Any) -> list[Any]:
    if isinstance(maker, Kernel) or not callable(maker):
        raise ArgumentError(
            "with `sizes`, bench needs a function that takes a size and returns what to time\n"
            "  Such as lambda n: functools.partial(kernel, np.ones(n, np.float32), n, grid_dim=..., block_dim=...)."
        )
    listed = list(sizes) if isinstance(sizes, Iterable) else []
    if not listed:
        raise ArgumentError(f"sizes must be a list with something in it, but got {describe(sizes)}")
    return [int(size) if isinstance(size, numbers.Integral) else size for size in listed]


def _amount(keyword: str, amount: Any, size: Any) -> float | None:
    value = amount(size) if callable(amount) and size is not None else amount
    if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
        raise ArgumentError(f"{keyword} must be a number, or with `sizes` a function of one, but got {describe(value)}")
    return None if value is None else float(value)


def _named(subjects: Any) -> dict[str, Any]:
    if isinstance(subjects, Mapping):
        pairs = [(str(name), subject) for name, subject in subjects.items()]
    else:
        pairs = [(_name(item), item) for item in (subjects if isinstance(subjects, list | tuple) else [subjects])]
    result: dict[str, Any] = {}
    for name, subject in pairs or [("", subjects)]:
        if not callable(subject):
            raise ArgumentError(
                f"bench needs a kernel, a function, or a list or dict of them, but got {describe(subject)}\n"
                "  To time an expression, put `lambda:` before it."
            )
        result[f"{name} ({len(result) + 1})" if name in result else name] = subject
    return result


def _name(subject: Any) -> str:
    if isinstance(subject, Kernel):
        return subject.spelling
    if isinstance(subject, functools.partial):
        return _name(subject.func)
    return str(getattr(subject, "__name__", type(subject).__name__)).strip("<>")


def _bind(subject: Any, args: Sequence[Any], named: Mapping[str, Any], is_alone: bool) -> Contestant:
    """The arguments given to `bench` serve whatever has none of its own, and takes some."""
    own_args, own_named = (), {}
    if isinstance(subject, functools.partial) and not isinstance(subject, Kernel):
        subject, own_args, own_named = subject.func, subject.args, subject.keywords
    options, by_name = split_keywords(named)
    if own_args or not (isinstance(subject, Kernel) or _accepts(subject, args, by_name | own_named)):
        args, by_name = own_args, {}
    if isinstance(subject, Kernel):
        # A tuned kernel keeps its own shape among others that share one.
        tuned = {} if is_alone else subject.launch_options
        return Contestant(subject, args, {**options, **tuned, **by_name, **own_named})
    stream = {"stream": options["stream"]} if "stream" in options else {}
    return Contestant(subject, args, stream | by_name | own_named)


def _accepts(function: Any, args: Sequence[Any], named: Mapping[str, Any]) -> bool:
    try:
        signature = inspect.signature(function)
    except ValueError:  # Many built-in functions have none.
        return True
    try:
        signature.bind_partial(*args, **named)
    except TypeError:
        # If it cannot do without arguments either, the call itself will say what is wrong with these.
        return any(
            item.default is item.empty and item.name not in named and item.kind == item.POSITIONAL_OR_KEYWORD
            for item in signature.parameters.values()
        )
    return True


def _takes(function: Any, keyword: str) -> bool:
    try:
        return keyword in inspect.signature(function).parameters
    except ValueError:
        return False
