"""Predicts a launch's time without a GPU, by scheduling its machine code on a model of one SM.

    trace           what the simulator saw some blocks do: each warp's path through the PTX, and its requests
    machine_code    the SASS, with the stalls and scoreboards that the assembler put in it
    alignment       each warp's path through that
    placement       how many blocks an SM holds and runs
    operations      what each instruction asks of the pipes and of shared memory
    fetching        what misses in the caches of instructions and of constants add
    requests        what each request asks of L1, L2 and DRAM; `replay` and `dram` model the caches
    workload        all of that as one stream of operations for each warp
    multiprocessor  runs the streams against the clock
    model           scales that to the grid, and names the bottleneck in an `Estimate`

Every number of the hardware's is in `constants`, and comes from a microbenchmark in `measure/calibration`.

Take `y[i] += 2 * x[i]` on 2**24 floats, in blocks of 256, on an H100. The busiest SM runs 497 blocks, 8 at a time. Each
warp moves 384 bytes through DRAM, of whose 1,500 bytes a cycle this SM gets a 132nd: 34 cycles, against 5 to issue its
instructions. DRAM is busy nearly all the time, and the 3,976 warps take 70 µs. With blocks of 32 the GPU cannot start
blocks quickly enough, and they take 315 µs.
"""
