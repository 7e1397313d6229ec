"""Runs the threads of a launch, in the same order on every machine.

Each thread is a native function that runs until it must wait, and then leaves its next `State`. `scheduler` picks who
goes next: within a warp, the lanes with the lowest pc, one after another. `waits` completes barriers and warp
collectives. A block runs until it can do no more, and the next starts in its slot, or beside it if it is only waiting.

The scheduler returns to Python when its fuel (a budget of instructions) is spent, when no thread is ready, or when
threads wait for a helper: an instruction that Python runs. A `Machine` is Python's handle on that state, which lies in
a `Workspace`. A helper gets the `Group` of all the threads that wait at one instruction, in every resident block, so
that NumPy does their work in one go.

Take 3 blocks of 64 threads that store, call `__syncthreads()` and then `printf`. Block 0's two warps each run their 32
lanes to the barrier, which opens; they run on to the call. Blocks 1 and 2 start beside it and do the same. Python
prints for 192 threads, the scheduler runs them to their end, and the launch is done: two calls into native code.
"""
