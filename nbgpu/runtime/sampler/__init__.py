"""The process that simulates samples of a GPU's first launches, so that no launch has to wait for one.

In a thread, the simulator would take turns at the interpreter's lock with the user's launches. The child process has
only the kernel's PTX and the launch's `SampleJob`. It asks its parent for all else: 64 KiB of an array when a thread
first touches them, and the user's names and lines if it has something to report.

    process.py    the parent's side: starts the child, sends a job, and answers its questions
    child.py      the child's side: runs `simulator/sampling.py`
    messages.py   what the two send each other
"""
