"""Turns CUDA C++ into PTX and machine code, and says what is in it. Needs no GPU and no driver."""
