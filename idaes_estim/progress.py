"""The progress bar."""

import sys

from tqdm import tqdm


class Bar(tqdm):
    """On standard error, by default only in a terminal or a notebook, and after `delay` seconds."""

    monitor_interval = 0  # A thread would make it unsafe to fork workers.

    def __init__(
        self, total: int | None, shown: bool | None = None, delay: float = 0.0, label: str = ""
    ) -> None:
        if shown is None:
            shown = sys.stderr.isatty() or "ipykernel" in sys.modules
        layout = "[{bar:30}] {n}/{total} {desc}" if total else "{n} {desc}"
        super().__init__(
            total=total, desc=label, disable=not shown, delay=delay, bar_format=layout, miniters=1
        )

    def advance(self, label: str = "") -> None:
        if label:
            self.set_description_str(label, refresh=False)
        self.update()
