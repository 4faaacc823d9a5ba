"""Replacing the run or the sweep in a folder. Only files that training wrote are ever removed."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from fulltilt.runs.folder import RunFolder
from fulltilt.runs.progress import Note
from fulltilt.system import files

_MOST_NAMED = 5


def clear(folder: RunFolder, warn: Note) -> None:
    """Makes a locked folder ready for a new run, or refuses it."""
    with set_aside(folder, warn):
        pass


@contextlib.contextmanager
def set_aside(
    folder: RunFolder, warn: Note, is_replaced: Callable[[], bool] = lambda: False
) -> Iterator[None]:
    """Makes a locked folder ready for a new run, and deletes the old one only afterwards.

    On an error the old run is put back, unless `is_replaced` says that the new one has begun.
    """
    folder.require_unused()
    if not (folder.overwrite and folder.holds_run()):
        yield
        return
    runs = [*_members(folder), folder]
    with contextlib.ExitStack() as stack, files.writing(folder.path):
        for member in runs[:-1]:
            stack.enter_context(member.locked())
        old = [path for run in runs for path in run.own_files()]
        aside = Path(tempfile.mkdtemp(prefix=".replaced-", dir=folder.path))
        moved = {path: aside / path.relative_to(folder.path) for path in old}
        for path, hidden in moved.items():
            _move(path, hidden)
    others = _tidy(runs)
    try:
        folder.require_unused()
        yield
    except BaseException:
        if not is_replaced():
            for path, hidden in moved.items():
                _move(hidden, path)
        shutil.rmtree(aside)
        raise
    shutil.rmtree(aside)
    if others:
        names = ", ".join(others[:_MOST_NAMED]) + ", and more" * (len(others) > _MOST_NAMED)
        warn(f"The run in {folder.path} was replaced. These older files remain: {names}.")


def _members(folder: RunFolder) -> list[RunFolder]:
    """The runs of the sweep in a folder."""
    if not folder.group.exists():
        return []
    found = [
        RunFolder(x) for pattern in ("seed-*", "*=*/seed-*") for x in folder.path.glob(pattern)
    ]
    return [member for member in found if member.holds_run()]


def _move(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    path.replace(target)


def _tidy(runs: list[RunFolder]) -> list[str]:
    """Removes the folders that are now empty. Returns the names of what is left in the last."""
    *members, root = runs
    emptied = [run.checkpoints for run in runs]
    for member in members:
        (member.path / ".lock").unlink(missing_ok=True)
        emptied += [member.path, member.path.parent]
    for path in emptied:
        with contextlib.suppress(OSError):
            path.rmdir()
    return sorted(path.name for path in root.path.iterdir() if not path.name.startswith("."))
