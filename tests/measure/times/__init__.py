"""Launches whose times were recorded on real GPUs, to judge `estimate_ms` by.

python -m tests.measure.times.record    # On a GPU: writes that model's times.
python -m tests.measure.times.judge     # Anywhere: compares the estimates with them. `--all` takes every kernel.
python -m tests.measure.times.space     # Judges `autotune(..., budget=20)`, in all spaces or those named.
"""
