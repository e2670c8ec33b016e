"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

import sys
import time

from tqdm import tqdm

LOG_EVERY = 30.0


class Progress:
    def __init__(self, title: str, total: int | None, unit: str, is_shown: bool) -> None:
        self.title, self.total, self.unit, self.is_shown = title, total, unit, is_shown
        self.done, self.note, self.leaves_a_line = 0, "", True
        self.started = self.printed = time.monotonic()
        self.bar = None
        if is_shown and sys.stderr.isatty():
            scaled = unit == "token"
            self.bar = tqdm(desc=title, total=total, unit=unit, unit_scale=scaled, miniters=0)

    @property
    def elapsed(self) -> float:
        return max(time.monotonic() - self.started, 1e-6)

    def advance(self, count: int = 1) -> None:
        self.done += count
        if self.bar is not None:
            self.bar.set_postfix_str(self.note, refresh=False)
            self.bar.update(count)
        elif time.monotonic() - self.printed >= LOG_EVERY:
            self._print()

    def _print(self) -> None:
        self.printed = time.monotonic()
        if self.is_shown:
            line = tqdm.format_meter(
                self.done,
                self.total or 0,
                self.elapsed,
                ncols=0,
                prefix=self.title,
                unit=self.unit,
                unit_scale=self.unit == "token",
                postfix=self.note,
            )
            print(line, file=sys.stderr, flush=True)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar is not None:
            self.bar.leave = self.leaves_a_line
            self.bar.close()
        elif self.leaves_a_line:
            self._print()
