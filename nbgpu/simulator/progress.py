"""Shows that a long launch is alive."""

import sys
import time

from nbgpu.compiler.mangling import function_name

QUIET_SECONDS = 2.0
SECONDS_BETWEEN_UPDATES = 0.5


class Progress:
    def __init__(self, symbol: str, block_count: int) -> None:
        self.blocks_done = 0
        self._symbol, self._block_count = symbol, block_count
        self._start = time.monotonic()
        self._next_update = self._start + QUIET_SECONDS
        self._shown = ""

    def show(self) -> None:
        if (now := time.monotonic()) < self._next_update:
            return
        self._next_update = now + SECONDS_BETWEEN_UPDATES
        elapsed = now - self._start
        text = (
            f"Simulating {function_name(self._symbol)}: {self.blocks_done:,} of {self._block_count:,} blocks in "
            f"{elapsed:.0f} s"
        )
        if self.blocks_done:
            text += f", about {elapsed * (self._block_count / self.blocks_done - 1):.0f} s to go"
        self._replace(f"{text}. Interrupt to stop.")

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self._shown:
            self._replace("")
            print("\r", end="", file=sys.stderr, flush=True)

    def _replace(self, text: str) -> None:
        print(f"\r{text.ljust(len(self._shown))}", end="", file=sys.stderr, flush=True)
        self._shown = text
