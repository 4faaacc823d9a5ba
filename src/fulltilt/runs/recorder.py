"""What a run keeps while it trains: in memory, and in its folder if it has one."""

import math
import time
from collections.abc import Callable, Mapping, Sequence

import psutil

from fulltilt.data.dataset import Dataset
from fulltilt.deploy.policy import Policy
from fulltilt.profiling.clock import Clock
from fulltilt.runs.config import Config
from fulltilt.runs.folder import RunFolder, Summary
from fulltilt.runs.metrics import COLUMNS, MetricsWriter, Rows
from fulltilt.runs.run import Run, Session
from fulltilt.system import files, messages

_SECONDS_BETWEEN_PROGRESS = 3


class Recorder:
    """Keeps a run's metrics, summary, best policy and checkpoints."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder | None,
        clock: Clock,
        metric_names: Sequence[str],
        replay_bytes: Callable[[], int],
        *,
        earlier: Summary | None,
        data: Dataset | None,
        env: object,
        experiment: str,
    ) -> None:
        """Opens the run's files, if it has a folder.

        Args:
            metric_names: The columns of metrics.csv, beyond those that every run has.
            replay_bytes: Gives the replay buffer's present size.
            earlier: For a resumed run, the summary in its checkpoint.
            data: The dataset that the run learns from, for the `Run` to keep.
            env: The environment as the user gave it, for the `Run` to keep.
            experiment: The text of experiment.toml.
        """
        self.config, self.folder, self.clock = config, folder, clock
        self.summary: Summary = earlier or {
            "steps": 0,
            "peak_memory_bytes": 0,
            "best_return": None,
            "best_steps": None,
        }
        self._replay_bytes, self._data, self._env = replay_bytes, data, env
        self._experiment = experiment
        self._rows: Rows = []
        self._policy: Policy | None = None
        self._best: files.Arrays | None = None
        self._kept: dict[int, files.Arrays] = {}
        self._checkpoint: files.Arrays = {}
        self._metrics: MetricsWriter | None = None
        self._process, self._saved_at = psutil.Process(), time.perf_counter()
        self._shown_at = self._saved_at
        if earlier:
            clock.add_earlier(earlier)
        # The step of the latest checkpoint that was written whole.
        self.saved_steps: int = self.summary["steps"]
        self._last_row = (self.summary["steps"], clock.training())
        if folder:
            files.write_json(folder.config, config.to_json())
            columns = list(dict.fromkeys([*COLUMNS, *metric_names]))
            self._metrics = MetricsWriter(folder.metrics, columns, self.summary["steps"])
            self._rows = list(self._metrics.rows)
            folder.write_experiment(experiment, messages.warn)
            # The best policy may be newer than the checkpoint.
            self._best, facts = folder.read_best(messages.warn)
            self.summary |= facts

    def policy_with(self, arrays: files.Arrays) -> Policy:
        """The policy with these weights. It is compiled only once."""
        if self._policy is None:
            self._policy = Policy(self.config.algo, self.config.task, arrays)
        else:
            self._policy = self._policy.with_arrays(arrays)
        return self._policy

    def keep_if_best(self, mean_return: float, steps: int) -> None:
        """Keeps the latest `policy_with` if it scored best. A tie goes to the later policy."""
        assert self._policy is not None
        best = self.summary["best_return"]
        if self._best is None or best is None or mean_return >= best:
            self._keep(self._policy.arrays, {"best_return": mean_return, "best_steps": steps})

    def keep_if_lowest(self, error: float, steps: int, policy: files.Arrays | None) -> None:
        """Records the lowest validation error, and keeps any `policy` that reached it."""
        if error < self.summary.get("best_validation", math.inf):
            facts = {"best_validation": error, "best_validation_steps": steps}
            self.summary |= facts
            if policy is not None:
                self._keep(policy, facts)

    def keep_policy(self, policy: files.Arrays, counts: dict[str, int]) -> None:
        if self.folder:
            files.write_arrays(self.folder.kept_policy(counts["steps"]), policy, counts)
        else:
            self._kept[counts["steps"]] = policy

    def log(self, counts: dict[str, int], values: dict[str, float]) -> dict[str, float]:
        """Writes a row of metrics, and returns it."""
        (steps_then, then), now = self._last_row, self.clock.training()
        self._last_row = (counts["steps"], now)
        rate = (counts["steps"] - steps_then) / (now - then)
        row = {**counts, "wall_seconds": self.clock.wall(), "steps_per_second": rate, **values}
        self._note_memory()
        self._rows.append(dict(row))
        if self._metrics:
            self._metrics.write(row)
        return row

    def write_progress(self, counts: dict[str, int]) -> None:
        """Writes progress.json now and then, for the doctor and for a sweep's progress bar."""
        if self.folder and time.perf_counter() - self._shown_at >= _SECONDS_BETWEEN_PROGRESS:
            summary = self._summarised(counts, "running") | {"process": self._process.pid}
            files.write_json(self.folder.progress, summary)
            self._shown_at = time.perf_counter()

    def save_is_due(self) -> bool:
        waited = time.perf_counter() - self._saved_at
        return self.folder is not None and waited >= self.config.options.checkpoint_seconds

    def save(
        self,
        counts: dict[str, int],
        status: str,
        snapshot: Callable[[], files.Arrays],
        policy: files.Arrays,
    ) -> None:
        self.summary = self._summarised(counts, status)
        if self.folder:
            self.folder.write_checkpoint(counts["steps"], snapshot(), self.summary)
            self.saved_steps = counts["steps"]
            files.write_arrays(self.folder.policy, policy, counts)
            files.write_json(self.folder.summary, self.summary)
            self.folder.progress.unlink(missing_ok=True)
        elif status != "running":
            self._checkpoint = snapshot()
        self._latest, self._saved_at = policy, time.perf_counter()

    def run(self) -> Run:
        """The run as it was last saved."""
        policy, store = self.policy_with(self._latest), self.folder or self._checkpoint
        session = Session(self._rows, self._experiment, self._env, self._kept)
        return Run(self.config, self.summary, policy, self._best, store, self._data, session)

    def close(self) -> None:
        if self._metrics:
            self._metrics.close()

    def _summarised(self, counts: dict[str, int], status: str) -> Summary:
        self._note_memory()
        phases, training = self.clock.phases(), self.clock.training()
        return self.summary | {
            **counts,
            "status": status,
            "wall_seconds": sum(phases.values()),
            "compile_seconds": phases["compile"],
            "steps_per_second": counts["steps"] / training,
            "updates_per_second": counts["updates"] / training,
            "phase_seconds": phases,
            "time_details": dict(self.clock.details),
            "replay_bytes": self._replay_bytes(),
        }

    def _keep(self, policy: files.Arrays, facts: Mapping[str, object]) -> None:
        self._best = policy
        self.summary |= facts
        if self.folder:
            files.write_arrays(self.folder.best_policy, policy, facts)

    def _note_memory(self) -> None:
        used = self._process.memory_info().rss
        self.summary["peak_memory_bytes"] = max(self.summary["peak_memory_bytes"], used)
