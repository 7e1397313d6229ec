"""Compiles PTX to LLVM IR, and holds the table of instructions.

Each routine becomes one native function, which runs one thread until it must wait. It starts with a `switch` on the
point at which to resume, and keeps its registers in the thread's register file in between. The `Emitter` writes it, and
asks the `table` what each instruction means. An instruction is one of three things, and never two:

    an operation   only computes, as `add.s32` does; `poison` has the rules by which its uninitialized inputs spread
    emitted        writes its own IR through the emitter, as `ld` and `bra` do
    a helper       suspends the thread, and is run by Python for all that wait there; a `Form` reaches its operands

A kernel is first built with no optimization: that is quick, and each access calls the runtime library. Once it has run
for long, it is built again with `accesses` inline and with vector code, which `lanes` tries first. The launch goes on
in the new code from the same registers. `Tier` lists the builds.

A kernel with one `__syncthreads()` has two resume points: 0 is its start, and 1 follows the barrier. At the barrier a
thread stores its live registers, notes the 1, and leaves the outcome `ARRIVING`. The next call's `switch` jumps to
point 1.
"""
