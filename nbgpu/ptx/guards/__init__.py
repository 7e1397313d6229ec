"""Rewrites a kernel so that a thread that would fault leaves a note and exits instead.

The guarded copy is a program of its own. It reads its bounds from a table, and writes its note to a state, both of
which the host fills before each launch. Their words are 64 bits wide.
"""
