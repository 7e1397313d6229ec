"""Reads PTX, the compiler's portable assembly language."""
