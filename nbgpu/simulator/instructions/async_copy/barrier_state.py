"""What an mbarrier holds."""

from typing import Any, NamedTuple

import numpy as np

from nbgpu.dtypes import Array

FIELD_BITS = 20
FIELD = (1 << FIELD_BITS) - 1
STATE = np.dtype(np.int64)


class BarrierState(NamedTuple):
    """The 64 bits are opaque to kernels, so the layout is ours."""

    pending: Array
    expected: Array
    bytes_due: Array  # Modulo the field: bytes may arrive before `expect_tx` announces them.
    phase: Array

    @staticmethod
    def of(raw: Any) -> "BarrierState":
        return BarrierState(
            raw & FIELD, raw >> FIELD_BITS & FIELD, raw >> 2 * FIELD_BITS & FIELD, raw >> 3 * FIELD_BITS
        )

    def packed(self) -> Array:
        pending, expected, bytes_due, phase = self
        return (
            pending & FIELD
            | (expected & FIELD) << FIELD_BITS
            | (bytes_due & FIELD) << 2 * FIELD_BITS
            | (phase & 1) << 3 * FIELD_BITS
        )


def advance(raw: Any, arrivals: Any, drops: Any, new_bytes: Any) -> Array:
    state = BarrierState.of(raw)
    pending, expected, bytes_due = state.pending - arrivals, state.expected - drops, state.bytes_due + new_bytes & FIELD
    is_complete = (pending == 0) & (bytes_due == 0)
    return BarrierState(pending + is_complete * expected, expected, bytes_due, state.phase + is_complete).packed()
