"""Writing the folder of a run that has already been trained."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator

from fulltilt.core.errors import InputError
from fulltilt.runs import metrics, overwriting
from fulltilt.runs.config import Config
from fulltilt.runs.folder import RunFolder, Summary
from fulltilt.system import files, messages


@contextlib.contextmanager
def into(target: RunFolder) -> Iterator[RunFolder]:
    """Gives a scratch folder, whose files move into `target` once they are all written."""
    target.require_unused()
    with (
        target.locked(),
        files.writing(target.path),
        tempfile.TemporaryDirectory(prefix=".saving-", dir=target.path) as scratch,
    ):
        yield (written := RunFolder(scratch))
        overwriting.clear(target, messages.warn)
        target.checkpoints.mkdir(exist_ok=True)
        for path in written.own_files():
            if path == written.experiment:
                target.write_experiment(path.read_text(encoding="utf-8"), messages.warn)
            else:
                path.replace(target.path / path.relative_to(scratch))


def copy(source: RunFolder, folder: RunFolder, summary: Summary) -> None:
    """Copies a run's own files, if they are still those of the run that has this summary."""
    source.read_config()
    same = ("steps", "wall_seconds")
    if source.is_locked() or any(source.read_summary()[x] != summary[x] for x in same):
        raise InputError(
            f"The run in {source.path} is training, or has changed since it was opened. Open it "
            "again with ft.load once it has stopped, and save that."
        )
    folder.checkpoints.mkdir()
    for path in source.own_files():
        shutil.copyfile(path, folder.path / path.relative_to(source.path))


def write(
    folder: RunFolder,
    config: Config,
    summary: Summary,
    checkpoint: files.Arrays,
    best: files.Arrays | None,
) -> None:
    files.write_json(folder.config, config.to_json())
    folder.write_checkpoint(summary["steps"], checkpoint, summary)
    files.write_json(folder.summary, summary)
    if best is not None:
        scores = {name: value for name, value in summary.items() if name.startswith("best_")}
        files.write_arrays(folder.best_policy, best, scores)


def write_records(folder: RunFolder, rows: metrics.Rows, experiment: str) -> None:
    folder.write_experiment(experiment, messages.warn)
    with contextlib.closing(metrics.MetricsWriter(folder.metrics, metrics.COLUMNS, 0)) as writer:
        for row in rows:
            writer.write(row)
