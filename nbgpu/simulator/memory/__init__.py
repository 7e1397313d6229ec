"""Memory: who owns it, and how native code reads and writes it with every check.

The `Heap` hands out an `Allocation` for each buffer or view, and keeps a table of their regions that native code reads.
`translation` takes an address to a place in a storage, or refuses it. `transfers` moves the bytes, with their poison,
and tells the plugins. `bulk` does the same for a whole array of accesses, on behalf of a helper.
`async_copies` holds what each `cp.async` has read, until its thread waits for it.

Take a load of `x[3]`, where `x` is a buffer of 1,000 floats in window 0x80001. Its address is that window's middle plus
12. The table's entry 1 has the region: 12 + 4 is within its 4,000 bytes. If the four bytes of validity there all say
`DEFINED`, the poison is zero. Optimized code does this much inline, through the TLB, and comes here for the rest.
"""
