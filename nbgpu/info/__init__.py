"""Facts about GPUs, and the occupancy that follows from them."""

from nbgpu.info.facts import Flops, Info, Residency

__all__ = ["Flops", "Info", "Residency"]
