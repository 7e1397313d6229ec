"""The GPU back end. Only this package imports the driver.

`device` has the `Backend`. It is made of one `Gpu` (the context, waiting and releasing), an `Allocator`, a `Monitor`
and a `Stager` for transfers, whose threads are in `parallel_copy`. `modules` loads programs, and `launcher` makes the
plans that launch their kernels, by the policy of `nbgpu.guarding`. `kernel_graphs` repeats their commonest launches.
The monitor owns the memory that guarded kernels share, and serves them: `lookups` answers their questions about
addresses, and `interrupts` ends their loops.

A launch of `saxpy(2.0, x, y, 1000)` is a record of 112 bytes, which the driver reads in place: 32 of arguments, the
launch's number, two sizes, and the driver's own configuration. The plain kernel takes the first 28 as its parameters.
Its guarded copy takes the number and the sizes too.
"""
