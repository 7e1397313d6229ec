"""Turns a function that runs one thread into one that runs 16 lanes at once, with SIMD instructions and masks.

It works on the IR that `codegen` has written, so no instruction and no check is written twice. A *region* is the code
that a thread can reach from one resume point before it next waits. Its vector function is a transaction. If a lane
makes a call, or takes a branch that is marked unlikely, the function aborts: it undoes its stores, and the lanes run
the scalar code one by one. So do atomics, volatile flags and stores to one address, and the race checker aborts it
wherever one lane meets a cell that another has touched. A transaction that commits therefore leaves just what the
scalar code would have, and no result or report depends on which ran.

    hints        what scalar code tells the vectorizer
    parser       reads a function's IR into statements, and inlines its calls
    region       the blocks that a resume point reaches, laid out by dominators
    values       how a value differs between lanes, and the arithmetic on such values
    memory       loads and stores of many lanes
    strides      whether the offsets of an access are evenly spaced
    undo         the log that an abort plays back
    translator   follows the branches with masks

Take `if (t < 8) s[t] += 1` for lanes 0 to 15. One comparison gives the mask 0x00ff, and another shows that `t` is
consecutive. So one masked load fetches their shadow words, one their values, and two masked stores put them back.
"""
