"""Finds data races. Threads run in lockstep here, which hides them, so every access is checked against the last few."""
