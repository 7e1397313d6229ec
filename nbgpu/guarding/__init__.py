"""The host's side of guarded launches. It needs no driver, so the simulator can run all of it in tests.

- `copies` builds a kernel's guarded copies, with the device functions of `library`.
- `policy` chooses the copy for each launch, and whether to wait for it. `known` holds the choices that are final.
- `log` remembers recent launches, and `reports` turns the `notes` that their faulted threads left into errors.
- `output` formats what kernels printed.

Take `y[i] = x[index[i]]`, launched 100 times on the same buffers. The first launch runs with three guards, and waits.
It is clean, so the other 99 keep only the guard on `x`, and return at once. If the 60th meets a bad index, its thread
leaves a note and sets a word of host memory. The next launch or wait sees that word, and raises the 60th's error.
"""
