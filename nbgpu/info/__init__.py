"""Facts about GPUs, and the occupancy that follows from them."""

from nbgpu.info.facts import Info, Residency

__all__ = ["Info", "Residency"]
