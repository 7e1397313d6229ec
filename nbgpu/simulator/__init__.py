"""Runs a kernel's PTX on the CPU, with every check on. It translates the PTX to LLVM IR, and that to machine code.

Each of these imports only from those above it:

    analysis      numbers a kernel's instructions, and lays out its registers and memory
    state         the records of a running launch, and the hooks for plugins
    memory        the heap, and checked accesses
    vectorizer    turns the code of one thread into that of 16 lanes
    engine        the scheduler: threads, warps, barriers and deadlocks
    codegen       one native function for each PTX function
    instructions  what each opcode does; `libc` has `printf`, `malloc` and `assert`
    checks        the plugins that find races and uninitialized values
    executable, launch    a kernel's code, and one run of it
    streams       finds races between launches, copies and the host
    hidden_locals runs a block of a `-G` build, for the bugs that the optimizer removes
    module        a loaded program
    sampling      checks a few blocks of a GPU's launch
    device        the back end

Four terms recur. A *plugin* is a checker or a profiler, whose hooks are compiled into the native code. A *helper* is an
instruction that Python runs, for many threads at once. *Poison* marks an uninitialized value, as in MemorySanitizer.
The *runtime library* is the native code that all kernels share: the scheduler, checked accesses and the plugins' hooks.

Take `y[i] += a * x[i]`. `codegen` turns its dozen instructions into a function that runs one thread. The scheduler
calls it for each lane of each warp. At each load, `memory` checks bounds and poison, and tells the race checker.
The first launch runs unoptimized code, which is quick to build. A kernel that runs for long is optimized, and then
takes half a warp at a time.
"""
