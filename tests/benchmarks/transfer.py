"""A gibibyte of NumPy to the GPU and back. Needs a GPU and CuPy."""

import cupy
import numpy as np

import nbgpu
from tests.benchmarks.measuring import race, report


def main():
    device, values = nbgpu.set_device("cuda"), np.arange(1 << 28, dtype=np.int32)
    ours, theirs, pinned = (
        device.to_device(values),
        cupy.asarray(values),
        device.enqueue_create_host_buffer(1 << 28, np.int32),
    )
    assert np.array_equal(ours.to_numpy(), values)
    assert np.array_equal(theirs.get(), values)
    pinned[:] = values

    def finished(copy):
        return lambda: (copy(), device.synchronize())

    there = {
        "CuPy": finished(lambda: cupy.asarray(values)),
        "nbgpu": finished(lambda: device.to_device(values)),
        "nbgpu, from a host buffer": finished(lambda: device.enqueue_copy(ours, pinned)),
    }
    back = {
        "CuPy": theirs.get,
        "nbgpu": ours.to_numpy,
        "nbgpu, to a host buffer": lambda: device.enqueue_copy(pinned, ours),
    }
    report(f"1 GiB to {device}", race(there, 7), "CuPy", "ms")
    report("1 GiB back, into a new array", race(back, 7), "CuPy", "ms")


if __name__ == "__main__":
    main()
