"""The folder for compiled programs, kernels and timings."""

import contextlib
import os
from pathlib import Path


def private_cache() -> Path | None:
    """Whoever can write to it can run code here, so it must be the user's alone."""
    with contextlib.suppress(OSError, RuntimeError):
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fulltilt"
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = home.stat()
        if os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022):
            return home
    return None
