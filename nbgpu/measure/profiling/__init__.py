"""Counts what a launch does, by watching it on the simulator.

A `ProfileTarget` is a launch that can be run again and again, and changes nothing. Its plugin runs the lanes of each
warp in lockstep, and gathers their accesses into `requests`. The `Counter` tallies instructions and requests, and
`costs` says what a request takes. `survey` picks the blocks that run, within a `budget`. Of those that are too long,
`loop_sampling` and `work_queues` leave out some work, and `fast_forward` runs the rest unwatched. The `Tracer` logs
some blocks for `estimating`, in `rounds`. `findings` names the waste, and asks the model what each cure would save. For
`memory_map`, the `MapRecorder` writes down every access of one block.

Say a warp reads `x[2 * threadIdx.x]`. That is one request, whose 32 offsets lie in 8 sectors where 4 would do. The next
warp's request has the same pattern, so native code only adds to the first one's weight.
"""
