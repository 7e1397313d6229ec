"""Runs PTX on the CPU, with NumPy doing each instruction for thousands of threads at once."""
