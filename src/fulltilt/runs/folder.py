"""The run folder: where each file is, and who may write to it."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from fulltilt.core.errors import InputError
from fulltilt.replay.frames import SEALED
from fulltilt.runs import files

# The second one is there for when the newest turns out to be damaged.
CHECKPOINTS_KEPT = 2


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.json"
        self.summary = self.path / "summary.json"
        self.progress = self.path / "progress.json"
        self.group = self.path / "group.json"
        self.metrics = self.path / "metrics.csv"
        self.policy = self.path / "policy.safetensors"
        self.best_policy = self.path / "best_policy.safetensors"
        self.checkpoints = self.path / "checkpoints"
        # Sealed arrays that were written or read whole. Any other file may be a damaged one.
        self._sound: set[str] = set()

    def require_unused(self) -> None:
        if self.config.exists() or self.group.exists():
            raise InputError(
                f"{self.path} already holds a run. Choose another folder, or continue that run "
                "with `fulltilt resume` or ft.resume."
            )
        for path in (self.summary, self.metrics, self.policy, self.best_policy, self.checkpoints):
            if path.exists():
                raise InputError(f"{path} would be overwritten. Choose another folder.")

    def read_config(self) -> dict[str, Any]:
        if self.group.is_file():
            raise InputError(
                f"{self.path} holds a group of runs. Name the folder of one, which ends in seed-N, "
                "or open them all with ft.Group(path)."
            )
        if not self.config.is_file():
            raise InputError(
                f"{self.path} holds no run: it has no config.json. Give the folder that training "
                "wrote."
            )
        return files.read_json(self.config)

    def read_summary(self) -> dict[str, Any]:
        """While a run trains, its progress is newer than its last checkpoint."""
        with contextlib.suppress(InputError):
            return files.read_json(self.progress)
        return files.read_json(self.summary)

    @property
    def has_begun(self) -> bool:
        return self.summary.exists() or bool(self._checkpoints())

    def clear_false_start(self) -> None:
        """What a process wrote that was killed before its first checkpoint, which is of step 0."""
        if self.config.exists() and not self.has_begun and not self.policy.exists():
            with self.locked(), files.writing(self.path):
                shutil.rmtree(self.checkpoints, ignore_errors=True)
                self.metrics.unlink(missing_ok=True)
                self.config.unlink()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process dies, so it cannot go stale."""
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        with files.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise InputError(
                    f"{self.path} is in use by a run that is still training. Stop that run, or "
                    "choose another folder."
                ) from None
        try:
            yield
        finally:
            lock.release()

    def is_locked(self) -> bool:
        with contextlib.suppress(InputError), self.locked():
            return False
        # A folder that cannot be written to cannot be locked either.
        return os.access(self.path, os.W_OK)

    def write_checkpoint(self, steps: int, arrays: files.Arrays, facts: dict[str, Any]) -> None:
        """Each sealed array has a file of its own, which is written once and shared."""
        path = self.checkpoints / f"step-{steps:012d}.safetensors"
        sealed = [name for name in arrays if name.startswith(SEALED)]
        with files.writing(path):
            self.checkpoints.mkdir(exist_ok=True)
            for name in sealed:
                if name not in self._sound or not self._sealed(name).exists():
                    files.write_arrays(self._sealed(name), {name: arrays[name]}, {})
                    self._sound.add(name)
            rest = {name: array for name, array in arrays.items() if not name.startswith(SEALED)}
            files.write_arrays(path, rest, facts | {"sealed": sealed})
            # Any later checkpoint is one that was found damaged and passed over.
            kept = [other for other in self._checkpoints() if other <= path][:CHECKPOINTS_KEPT]
            for other in kept[1:]:
                with contextlib.suppress(InputError):
                    sealed += files.read_facts(other).get("sealed", [])
            ours = (self.checkpoints.glob(x) for x in (".*", f"{SEALED}*", "step-*.safetensors"))
            for other in set().union(*ours) - {*kept, *map(self._sealed, sealed)}:
                other.unlink()

    def read_checkpoint(self, note: Callable[[str], None]) -> tuple[files.Arrays, dict[str, Any]]:
        """The newest checkpoint that is whole."""
        paths = self._checkpoints()
        if not paths:
            raise InputError(f"{self.checkpoints} holds no checkpoint. Start the run anew.")
        for path in paths[:-1]:
            try:
                return self._read(path)
            except InputError:
                note(f"{path} is damaged, so the checkpoint before it is used.")
        return self._read(paths[-1])

    def _read(self, path: Path) -> tuple[files.Arrays, dict[str, Any]]:
        arrays, facts = files.read_arrays(path)
        for name in facts.pop("sealed", []):
            arrays |= files.read_arrays(self._sealed(name))[0]
            self._sound.add(name)
        return arrays, facts

    def _sealed(self, name: str) -> Path:
        return self.checkpoints / f"{Path(name).name}.safetensors"

    def _checkpoints(self) -> list[Path]:
        return sorted(self.checkpoints.glob("step-*.safetensors"), reverse=True)
