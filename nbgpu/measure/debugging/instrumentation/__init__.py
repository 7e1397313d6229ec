"""Turns a `-G` build into a program that the debugger can follow, and has the plugin that follows it.

`program.instrument` has the compiler keep every variable in memory (`declared` and `pinning`, and `variables` for
the rest), and then adds to each function. For `s += t;` on line 22:

    add.f32 %f3, %f2, %f32
    trace.float 0, %f3, %f2, %f32      `floats`: is the result a NaN or an infinity that no operand was?
    st.local.f32 [%SPL+8], %f3         `s` has a place in the frame
    trace.finish 7                     `stops`: this thread has passed through line 22
    trace.converge                     ... and lets the rest of its block catch up

The `tracer` defines the `trace` instructions, which are not PTX. `readable` simplifies the variables' types.
"""
