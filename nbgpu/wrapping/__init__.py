"""Makes a `Kernel` of a function that Triton or Numba compiles.

Each of those compilers makes PTX with no GPU, for one set of argument types and constants. A `WrappedKernel` hands each
launch to its language's front end, which returns an ordinary kernel and the arguments that its PTX takes:

    wrapped          `wrap`, and the kernel that it returns
    fast_path        remembers the translations of launches
    front_end        what a language must do: compile, and translate a launch
    from_triton      Triton's front end
    redundant_loads  keeps Triton's redundant loads from being reported as races
    from_numba       Numba's front end
    numba_linking    links the code that such a kernel calls into its PTX
    variant          one compilation as an ordinary kernel, which reports in Python's lines and names
    arrays           what a front end needs to know of an array, whichever library it is from

Say `add(x, y, 1000, BLOCK=256, grid_dim=4)` calls a Triton kernel with two float32 arrays. The front end compiles it
for two aligned `*fp32`, an `i32` and that BLOCK, unless it has done so before. Triton adds two pointers to scratch
memory, and chose four warps. So the launch becomes `variant(x, y, 1000, None, None, grid_dim=4, block_dim=128)`, and
from there on it takes the same path as any other.
"""
