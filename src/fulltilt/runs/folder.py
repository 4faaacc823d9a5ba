"""The run folder: where each file is, and who may write to it."""

import contextlib
import math
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from fulltilt.core.errors import InputError
from fulltilt.profiling.clock import PHASES
from fulltilt.replay.frames import SEALED
from fulltilt.runs import metrics
from fulltilt.system import files

# The second one is there for when the newest turns out to be damaged.
CHECKPOINTS_KEPT = 2
_FROM_CHECKPOINT = "`fulltilt resume` writes it again from the latest checkpoint."
_TOTALS = ("steps", "updates", "wall_seconds", "peak_memory_bytes")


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
        """A false start holds nothing, and may be written over."""
        if self._is_false_start():
            return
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

    def validation_metrics(self) -> list[str]:
        """What may judge its fit. Older folders do not say."""
        with contextlib.suppress(InputError):
            if isinstance(name := self.read_config().get("validation_metric"), str):
                return [name]
        return ["bellman_error", "cloning_loss"]

    def read_summary(self) -> dict[str, Any]:
        """As of the latest checkpoint."""
        return _summary_in(self.summary)

    def read_progress(self) -> dict[str, Any]:
        """While a run trains, this is newer than its summary."""
        with contextlib.suppress(InputError):
            return _summary_in(self.progress)
        return self.read_summary()

    def read_policy(self) -> files.Arrays:
        return files.read_arrays(self.policy, _FROM_CHECKPOINT)[0]

    def read_best(self, note: Callable[[str], None]) -> tuple[files.Arrays | None, dict[str, Any]]:
        """With what made it the best. A run can do without it."""
        try:
            return files.read_arrays(self.best_policy, "The run is opened without it.")
        except InputError as error:
            if self.best_policy.exists():
                note(str(error))
            return None, {}

    @property
    def has_begun(self) -> bool:
        return self.summary.exists() or bool(self._checkpoints())

    def _is_false_start(self) -> bool:
        """What a process left that was killed before its first checkpoint, which is of step 0."""
        with contextlib.suppress(InputError):
            ours = {"format", "algorithm", "versions"} <= files.read_json(self.config).keys()
            logged = self.metrics.exists() and metrics.read(self.metrics)
            holds = any(path.exists() for path in (self.policy, self.best_policy, self.group))
            return ours and not (logged or holds or self.has_begun)
        return False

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
                if not other.is_dir():
                    other.unlink()
                elif other.suffix == files.SCRATCH:
                    shutil.rmtree(other)

    def read_checkpoint(self, note: Callable[[str], None]) -> tuple[files.Arrays, dict[str, Any]]:
        """The newest checkpoint that is whole."""
        paths = self._checkpoints()
        if not paths:
            raise InputError(
                f"{self.checkpoints} holds no checkpoint. If the run was stopped as it began, "
                "start it again with `fulltilt train`."
            )
        for path in paths[:-1]:
            try:
                return self._read(path)
            except files.DamageError:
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


def _summary_in(path: Path) -> dict[str, Any]:
    summary = files.read_json(path, _FROM_CHECKPOINT)
    with files.reading(path, _FROM_CHECKPOINT):
        numbers = [summary[name] for name in _TOTALS]
        numbers += [summary["phase_seconds"][name] for name in (*PHASES, "overhead")]
        numbers += summary.get("time_details", {}).values()
        if not all(map(math.isfinite, numbers)) or not isinstance(summary["status"], str):
            raise ValueError("a total is not finite, or the status is not text")
    return summary
