"""The patterns that break the letter of CUDA's memory model, and go unreported unless a launch is strict.

`python -m tests.simulator.exemptions` writes this table into the manual, and the tests have a kernel for each.
"""

import enum
from collections.abc import Iterable
from typing import Any

from nbgpu.native.module import current_body


class Exemption(enum.Enum):
    """Each has its pattern, and the reason."""

    SAME_VALUE = "Many threads store the same value.", "Every order gives the same result."
    UNFENCED_READER = (
        "A thread sees a flag by an atomic or a volatile load, and has no fence after it. Taking a spin lock does "
        "need one.",
        "The CUDA guide's sum by the last block does so. A `memory_order_relaxed` load still needs its fence.",
    )
    SHUFFLED_FLAG = (
        "One lane sees a flag, and tells the others by a shuffle or a vote.",
        "CUB's look-back scan does so.",
    )
    RELAYED_FLAG = (
        "A thread sees other blocks' flags, and raises one of its own with no further fence.",
        "The writers' own fences have already made their data visible.",
    )
    SHARED_FENCE = (
        "Threads fence and meet at a barrier, and one of them raises the flag.",
        "Their fences have ended by the time that the barrier opens.",
    )
    PEEK = (
        "A plain load comes before a compare-and-swap in the same array; before a minimum or maximum at the same "
        "address, and is only compared or passed to it; or before any atomic there but an addition, and only decides "
        "whether to run it.",
        "The CUDA guide's `atomicAdd` of doubles does so. The atomic corrects a stale value.",
    )
    COUNTER_RESET = (
        "A thread that has seen a counter's value reads or resets it with a plain access.",
        "NVIDIA's `threadFenceReduction` sample does so.",
    )
    DIFFERENT_BARRIERS = (
        "Whole warps meet at different `__syncthreads()` lines, and stay in step.",
        "The hardware counts warps at a barrier, and does not look at where they are.",
    )
    GROUP_SCRATCH = (
        "A collective of a tile that is larger than a warp reuses its scratch after only a shuffle.",
        "It is in NVIDIA's own `cooperative_groups` headers.",
    )
    LOOSE_ARRIVAL = (
        "An arrival at an `mbarrier` is relaxed, or has block scope but goes to another block.",
        "CUTLASS's pipelines do so.",
    )
    PIPELINE_REFILL = (
        "TMA refills a tile that threads have read and then released at an `mbarrier`, with no proxy fence.",
        "CUTLASS's pipelines do so.",
    )
    FIRST_FILL = (
        "TMA overwrites shared memory that threads wrote and then read, with a barrier between but no proxy fence.",
        "Triton's kernels do so, when they reuse scratch memory for a tile.",
    )
    COPIED_OPERAND = (
        "A tensor core reads shared memory with no proxy fence, in a kernel that uses `cp.async`.",
        "CUTLASS's and Triton's kernels that load by `cp.async` do so.",
    )
    REWRITTEN_FRAGMENT = (
        "A thread changes the registers of a `wgmma`'s A after a barrier, with no wait for the product.",
        "Triton's kernels do so. By then a GPU has read them.",
    )
    RELAXED_CLUSTER_ARRIVAL = (
        "A kernel that uses tensor memory orders its accesses by a relaxed arrival at the cluster's barrier.",
        "CUTLASS's Blackwell kernels do so.",
    )
    USED_TENSOR_LOAD = (
        "A thread uses what it loaded from tensor memory, and then signals with no `wait_load`.",
        "CUTLASS's Blackwell kernels do so. The use itself waits for the load.",
    )
    IMPLIED_LANES = (
        "A warp loads tensor memory at an address whose lane is 0, and means its own quarter.",
        "DeepGEMM's Blackwell kernels do so.",
    )

    @property
    def applies(self) -> bool:
        """In the native code that is being written."""
        return self.applies_under(current_body().module.options)

    def applies_under(self, plugins: Iterable[Any]) -> bool:
        return not any(plugin.is_strict for plugin in plugins)
