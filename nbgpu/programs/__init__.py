"""Builds and runs whole CUDA programs, `main` and all, with nbgpu standing in for NVIDIA's runtime library.

The user's process calls `entry.run`, and `runner` then builds the program and watches a child process run it:

    command_line reads the words of `nbgpu run` and `%%gpu_program`
    project      the sources and flags, and which source a file name in the compiler's output means
    nvcc         finds nvcc, and runs it through the cache
    build        compiles each source to a host object and PTX, and links the objects to a shared library
    diagnostics  retells the errors of nvcc and the linker
    process      starts the child, and shows its output
    messages     what the two processes tell each other
    host_lines   turns addresses in that library into the user's lines
    crashes      explains a signal that ended the child

The child runs `child`, which loads `loader.cpp` and then the program. Each `cuda...` call arrives in `api/`:

    loader       the Python side of `loader.cpp`, and of `launches.cpp`, which repeats safe launches without Python
    host_arrays  finds the bounds of the host's side of a copy
    device_code  the user's names for the kernels' parameters and variables
    api/         the runtime API, on any `Backend`

Say that line 9 has `cudaMemcpy(d, h, 4000, cudaMemcpyHostToDevice);` and `d` has 1000 bytes. The dynamic linker has
bound `cudaMemcpy` to `api.copies.copy`, which finds the allocation too short and fails with `cudaErrorInvalidValue`.
The loader gives the call's address, and `host_lines` line 9. That line drops the result, so the child sends a
`HostFault` for `run` to raise. Had the line read the result, the program would have got the code, and the user a
warning.
"""
