"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

import sys
import time

from tqdm import tqdm

LOG_EVERY = 30.0


class Progress:
    def __init__(
        self, title: str, total: int | None, unit: str = "shard", closing_line: bool = True
    ) -> None:
        self.closing_line = closing_line
        self.title, self.total, self.unit = title, total, unit
        self.done, self.note = 0, ""
        self.started = self.printed = time.monotonic()
        self.bar = (
            tqdm(desc=title, total=total, unit=unit, miniters=0, leave=closing_line)
            if sys.stderr.isatty()
            else None
        )

    @property
    def elapsed(self) -> float:
        return max(time.monotonic() - self.started, 1e-6)

    def advance(self, count: int = 1, note: str = "") -> None:
        self.done, self.note = self.done + count, note or self.note
        if self.bar is not None:
            self.bar.set_postfix_str(self.note, refresh=False)
            self.bar.update(count)
        elif time.monotonic() - self.printed >= LOG_EVERY:
            self._print()

    def _print(self) -> None:
        self.printed = time.monotonic()
        line = tqdm.format_meter(
            self.done,
            self.total or 0,
            self.elapsed,
            ncols=0,
            prefix=self.title,
            unit=self.unit,
            postfix=self.note,
        )
        print(line, file=sys.stderr, flush=True)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar is not None:
            self.bar.close()
        elif self.closing_line:
            self._print()
