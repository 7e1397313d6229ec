"""What can be known of a PTX function before it runs.

`control_flow` cuts a body into basic blocks and finds its loops. `liveness` says which registers each block needs.
`loops` says which loops may be waiting for another thread, and what decides whether each ends. `provenance`
says which arrays an address may come from, and `bases` which it must. `dominators` gives control dependence, and
`taint` what each value and branch depends on. `def_use` lists each register's readers and writers.

In `for (i = 0; i < n; i++) sum += x[i];` there is one loop. `i`, `n`, `x` and `sum` are live at its latch, and of those
that it changes only `i` decides when it ends.
"""
