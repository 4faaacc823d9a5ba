"""Progress in a Jupyter notebook, with no widgets to install."""

import html
import sys
import time

# Each update is a message to the browser, whose server drops them if they come too fast.
_SECONDS_BETWEEN_UPDATES = 0.25


def is_running() -> bool:
    """Whether this process is a notebook's kernel. IPython in a terminal has no kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class ProgressBar:
    """A bar and a line of text in the cell's output, which each update replaces."""

    def __init__(self, done: int, total: int) -> None:
        self._total, self._shown_at = total, 0.0
        self._latest = self._bundle(done, "")
        self._handle = sys.modules["IPython"].display.display(
            self._latest, raw=True, display_id=True
        )

    def update(self, done: int, text: str) -> None:
        self._latest = self._bundle(done, text)
        if time.perf_counter() - self._shown_at >= _SECONDS_BETWEEN_UPDATES:
            self._show()

    def close(self) -> None:
        self._show()

    def _show(self) -> None:
        self._handle.update(self._latest, raw=True)
        self._shown_at = time.perf_counter()

    def _bundle(self, done: int, text: str) -> dict[str, str]:
        bar = f'<progress value="{done}" max="{self._total}"></progress>'
        line = f'<code style="white-space: pre-wrap">{html.escape(text)}</code>'
        return {"text/html": f"{bar} {line}", "text/plain": text}
