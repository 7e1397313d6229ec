"""Contexts, buffers, modules and kernels: what users hold, and the one path from a call to the back end.

A `Module` holds a `Code`, which compiles on demand and owns the module's variables. A `Kernel` names one function in
it. A `DeviceContext` wraps a `Backend`, and a `DeviceBuffer` is a `DeviceArray` with the user's methods.

    saxpy(2.0, x, y, 1000, grid_dim=4, block_dim=256)

1. `kernel.py` binds the kernel to the session's device, once. For a template, `overloads.py` picks the instance.
2. `arguments/` checks the four values against `(float, const float*, float*, int)` and packs them into 28 bytes. It
   notes that each pointer has 4,000 bytes behind it, and stages NumPy arrays. `interop/` reads other libraries' arrays.
3. `launch/prepare.py` checks the shape, picks the stream, and hands all that to the back end's `Plan`.
4. `launch/repeats.py` remembers the outcome, so that the next call with float32 arrays of any size skips the checks
   whose answers cannot have changed.

Imports run down this list: module, kernel, overloads, code, variables, context, launch/, arguments/, tensor_map,
texture, pointer, streams, buffer, copies, interop/, host_arrays, device_array, devices, sampler/, regions,
scalars, strides.
"""
