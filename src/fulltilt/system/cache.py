"""The folder that keeps compiled programs, kernels and timings between runs.

Everything in it can be made again, so no fault of the cache stops a run. Each file ends in a
checksum of its content. A damaged file counts as missing and is written anew, which matters
because loading damaged machine code kills the process. A cache that cannot be written is still
read, and the user is told.
"""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock
import platformdirs

from fulltilt.system import fallbacks

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_ELSEWHERE = "or set XDG_CACHE_HOME to another folder"


def private_cache() -> Path | None:
    """The cache's folder, or None after saying why it cannot be used.

    Whoever can write to it can run code in this process, so it must be the user's alone.
    """
    try:
        home = platformdirs.user_cache_path("fulltilt", appauthor=False).absolute()
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = home.stat()
    except (OSError, RuntimeError) as error:
        cause = f"Its folder cannot be made ({error}). Put that right"
    else:
        if os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022):
            return home
        cause = f"Another user can write to {home}, and could put code there. Delete it"
    fallbacks.report(f"The cache is not used, so every run compiles again. {cause}, {_ELSEWHERE}.")
    return None


def read(path: Path) -> bytes | None:
    """What `write` stored at `path`, or None if that is missing, unreadable or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
    if hashlib.sha256(content).digest() != checksum:
        return None
    # `trim` takes the modification time for the time of last use.
    with contextlib.suppress(OSError):
        os.utime(path)
    return content


def write(path: Path, content: bytes) -> bool:
    """Store `content` at `path`, in a subfolder of the cache. Returns whether that worked."""
    # A process that has the old file loaded keeps it, and none ever sees half of the new one.
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial.write_bytes(content + hashlib.sha256(content).digest())
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        fallbacks.report(
            f"The cache in {path.parent.parent} cannot be written ({error.strerror}), so later "
            f"runs will compile again. Free some space, delete that folder, {_ELSEWHERE}."
        )
        return False
    return True


@contextlib.contextmanager
def making(path: Path) -> Iterator[None]:
    """Let one process at a time make `path`. Where no lock can be had, each makes its own."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(mode=0o700, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock")))
        yield


def trim(folder: Path, max_bytes: int) -> None:
    """Delete the least recently used files of `folder` until the rest fit in `max_bytes`."""
    files = []
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            # Another process may be trimming too.
            with contextlib.suppress(OSError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > max_bytes:
            with contextlib.suppress(OSError):
                path.unlink()


class ProgramStore:
    """The store behind JAX's persistent compilation cache, with JAX's `get` and `put`.

    JAX's own store has no checksum, never replaces a damaged entry, and must write to be read.
    """

    def __init__(self, folder: Path, max_bytes: int) -> None:
        # JAX reads `_path` when it resets its cache.
        self._path, self._max_bytes = folder, max_bytes
        self._bytes_until_trim = 0

    def get(self, key: str) -> bytes | None:
        return read(self._path / f"{key}-cache")

    def put(self, key: str, value: bytes) -> None:
        # Trimming looks at every file, so it is done at the first write and then seldom.
        if len(value) > self._bytes_until_trim:
            self._bytes_until_trim = self._max_bytes // 20
            trim(self._path, self._max_bytes - max(len(value), self._bytes_until_trim))
        self._bytes_until_trim -= len(value)
        write(self._path / f"{key}-cache", value)
