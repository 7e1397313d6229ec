"""Contexts, buffers, modules and kernels: what users hold in their hands."""
