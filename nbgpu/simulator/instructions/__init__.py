"""What each instruction means, a file for each family. Importing a family enters it in the table.

`scalar`, `memory` and `sync` emit native code. So does `cp.async`. The rest of `async_copy`, and `tensor` and
`texture`, are helpers: NumPy runs them for all the threads that wait at one instruction.

`shl.b32 %r1, %r2, 40` matches a pattern in `scalar/bitwise.py`, whose function returns an `Operation` on a `U32`. Its
IR gives zero, since 40 is past the width. `mma.sync` matches one in `tensor/mma.py`: its threads wait until their warps
are whole, and then one matrix product in NumPy serves them all.
"""

import importlib
import pkgutil

for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_family.name)
