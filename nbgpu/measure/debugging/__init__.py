"""The debugger. The simulator is deterministic, so a `Trace` stores no history: it runs the launch again to answer.

    entry, trace      `debug`, and the questions that a `Trace` answers
    cursor            the moves of the widget: a step, a run to a line, a jump to a write
    events, lines     the search for writes and NaNs; the line that the user means
    postmortem        the variables of a faulting line
    timeline          a block's steps, with a bounded window of them and of their moments
    moments, values   the variables after one step, as bytes; and those bytes as arrays in their own types
    arrays            the launch's arrays by name: arguments, module variables and shared memory
    copied            a launch whose call is over, from a copy of its memory
    replay, memory    one launch, run again from a snapshot of its memory
    instrumentation   the `-G` build, with a mark at the end of each line, and the plugin that follows it

In a replay, all threads of a block take each line together. A step is one line, finished by some of them. Take
`trace.value("sum", 12, visit=3)`. The first replay runs the block alone, and finds that its threads finish line 12 for
the fourth time in step 41. The second pauses after step 41, and copies their stacks.
"""
