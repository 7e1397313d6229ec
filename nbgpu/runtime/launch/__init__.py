"""The one path from a call to the back end's `Plan`, which decides on guards and calls the driver.

`PreparedLaunch` checks the arguments and the shape, stages NumPy arrays and picks the stream. A call, `simulate`,
`bench`, `profile` and `autotune` all make one. The rest only remembers what it found:

- `fast_path.py` keeps a `Repeat` for each block size, set of options and kinds of array. After one `saxpy` on float32
  tensors with `block_dim=256`, a call with 5,000 elements and 20 blocks only reads two addresses and sizes, packs
  them, and launches. Whatever has no `Repeat`, or does not pack, goes to `PreparedLaunch`, which reports any error.
- `fixed.py` serves `nbgpu.kernels`, whose calls differ only in their addresses.

On a GPU, `first_launch.py` has the simulator run a few blocks of a kernel's first call, in another process.
"""
