"""The folder for compiled programs, kernels and timings."""

import contextlib
import os
from pathlib import Path

import filelock


def private_cache() -> Path | None:
    """Whoever can write to it can run code here, so it must be the user's alone."""
    with contextlib.suppress(OSError, RuntimeError):
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fulltilt"
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = home.stat()
        if os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022):
            return home
    return None


def drop_unfinished_programs(compiled: Path) -> None:
    """Remove entries of JAX's cache that a killed process or a full disk cut short.

    JAX writes an entry's time last, and an entry with none makes every later write fail.
    """
    with contextlib.suppress(OSError), filelock.FileLock(compiled / ".lockfile", timeout=1):
        names = {path.name for path in compiled.iterdir()}
        for name in names:
            if name.endswith("-cache") and f"{name.removesuffix('-cache')}-atime" not in names:
                (compiled / name).unlink()
