"""Finds data races, by happens-before.

As in ThreadSanitizer, memory is divided into cells, and each cell has a shadow: one word for each of its last few
accesses. A new access races with an earlier one if either writes and the earlier does not happen before it. Within a
block, two numbers decide that: the epochs of the block's last barrier and of the warp's. Order that comes from fences,
flags and mbarriers is kept in vector clocks.

    checker                  the plugin, whose hooks call the rest
    records                  its native state, and the layout of a shadow word
    facts                    what the PTX tells before a launch, such as the width of a cell
    loads, volatile, locks   mark the instructions that mean something other than their PTX says
    arrays                   follows pointers into calls, for `volatile`
    intervals                the reads of shared memory that no write can race with
    common_cases, inline     the fast path of the check, and its copy in optimized code
    shadow, history          the general check, and where a cell keeps its accesses
    pages                    the shadow of global memory, compressed where a launch has left it behind
    granules                 one cell for 16 bytes, where tiles move that many at a time; and runs of such accesses
    happens_before           whether one access comes before another, by epochs and `vector_clock`
    barriers, releases       how barriers, and how fences and flags, order accesses
    operations               the same for asynchronous operations, such as TMA's
    findings, patterns       decode what native code found, for `report` to word

Say thread 5 stores to `tile[5]` in epoch 1. `__syncthreads()` starts epoch 2, and thread 9 loads `tile[5]`. The shadow
says: this block, epoch 1, thread 5. That is before the barrier's epoch, so all is well, at the cost of one comparison.
With no barrier the epochs would be equal, thread 9's vector clock would have no entry for thread 5, and it is a race.
"""
