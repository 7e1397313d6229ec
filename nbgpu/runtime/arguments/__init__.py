"""Turns a call's Python values into the bytes that a kernel receives.

`Packing` walks the C++ signature, and refuses what does not fit. Each pointer gets a `Slot`. A device array's address
goes straight in. A NumPy array waits for `Staging`, which sorts out overlaps and layouts, and takes it to the device
through a `StagingArena`: two of 4,000 bytes lie at offsets 0 and 4,096 of one allocation, with one copy each way.
`views` adds the shape and strides for a `gpu::Tensor` or a span, and `textures` finds how the kernel reads a `Texture`.
A launch that is simulated for another device works on `DeviceCopy`s of that device's buffers.
"""
