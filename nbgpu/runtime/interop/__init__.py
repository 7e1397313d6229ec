"""Shares memory and streams with PyTorch, CuPy, JAX and other libraries, none of which is imported here.

`frameworks.borrow` gives a `Loan`: another library's array as a `DeviceArray` or a NumPy array over the same memory,
with its owner's stream. A `Route` then picks the stream for some work. With a tensor whose current stream is 0x55 and
a buffer of ours, the work goes on 0x55, and events order it both ways with the default stream, which owns the buffer.

A repeated launch reads PyTorch's and CuPy's arrays through `extractors`, and `exchange` has native ones for PyTorch.
"""
