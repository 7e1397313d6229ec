"""The one path from a call to the back end's `Plan`, which decides on guards and calls the driver.

`PreparedLaunch` checks the arguments and the shape, stages NumPy arrays and picks the stream. A call, `simulate`,
`bench`, `profile` and `autotune` all make one. The rest only remembers what it found:

- `matcher.py` is the native function that a call reaches. It packs the arguments by a `Repeat` that matches them.
- `fast_path.py` gives it the general path, for a call that matches none. `repeats.py` then makes a `Repeat` of that
  call, from `clauses.py` and `host_repeat.py`.
- `fixed.py` does the same for `nbgpu.kernels`, whose calls differ only in their addresses.

After `saxpy(2.0, x, y, 1000, grid_dim=4, block_dim=256)` on float32 tensors, the repeat takes any float, two contiguous
float32 tensors on that stream, an int that fits, 1 to 2^31 - 1 blocks, and 1 to 1,024 threads.

On a GPU, `first_launch.py` has the simulator run a few blocks of a kernel's first call, in another process.
"""
