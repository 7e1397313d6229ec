"""Blackwell's tensor memory, and the tensor core that works in it.

`TensorMemory` has each block's 512 columns of 128 lanes. A `CoreJob` is what one thread gives the tensor core to do,
and a `Patch` the cells that it touches. A product with M = 128 and N = 64 writes one patch: 64 columns in all four
quarters.
"""
