"""Shows that a long launch is alive."""

import sys
import time
from typing import Any

from nbgpu.compiler.mangling import function_name

QUIET_SECONDS = 2.0
LAYOUT = "{desc}: {n:,} of {total:,} blocks{postfix} in {elapsed}, {remaining} to go. Interrupt to stop."


class Progress:
    """Owns a line of text, which appears only once the launch has taken a while, and is cleared at its end."""

    def __init__(self, symbol: str, block_count: int) -> None:
        self._symbol, self._block_count = symbol, block_count
        self._start = time.monotonic()
        self._bar: Any = None

    def show(self, blocks_done: int, steps: int) -> None:
        if self._bar is None:
            if time.monotonic() - self._start < QUIET_SECONDS:
                return
            from tqdm import tqdm  # It is slow to import.

            # A notebook shows stderr in red, and a widget would stay in the saved file. Elsewhere stdout is the user's.
            stream = sys.stdout if "ipykernel" in sys.modules else sys.stderr
            title = f"Simulating {function_name(self._symbol)}"
            self._bar = tqdm(
                desc=title,
                total=self._block_count,
                initial=blocks_done,
                bar_format=LAYOUT,
                file=stream,
                leave=False,
                miniters=0,
                mininterval=1,  # A log keeps every version of the line.
                delay=1,  # Or it would show a line before its start is set back.
            )
            self._bar.start_t, self._bar.delay = self._bar.start_t - QUIET_SECONDS, 0
            self._bar.refresh()
        self._bar.set_postfix_str(f"{steps:,} warp instructions", refresh=False)
        self._bar.update(blocks_done - self._bar.n)

    def clear(self) -> None:
        """Makes way for other output."""
        if self._bar is not None:
            self._bar.clear()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
