"""Setting a run up, in an order that finds mistakes before anything is written."""

import contextlib
import dataclasses
from typing import Any

from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.errors import InputError
from fulltilt.data.dataset import Dataset
from fulltilt.engine.loops.base import Loop
from fulltilt.engine.loops.fused import FusedLoop
from fulltilt.engine.loops.host import HostLoop
from fulltilt.envs import sharing
from fulltilt.envs.adapters import atari
from fulltilt.envs.environment import Environment
from fulltilt.envs.workers import cluster
from fulltilt.evaluation.evaluator import Evaluator, gives_mean_q
from fulltilt.evaluation.playing import require_fit
from fulltilt.profiling.clock import Clock
from fulltilt.runs.config import Config
from fulltilt.runs.folder import RunFolder
from fulltilt.runs.options import Limits, Options
from fulltilt.runs.progress import Display
from fulltilt.runs.recorder import Recorder
from fulltilt.runs.run import Run
from fulltilt.system import backend, forks, processor
from fulltilt.training import env_ownership, fine_tuning
from fulltilt.training.autotune import worker_count
from fulltilt.training.setup import assembly, configuration, sources
from fulltilt.training.setup.image_notes import flattened_images
from fulltilt.training.setup.sources import Source
from fulltilt.training.trainer import Callback, Session
from fulltilt.training.validation import PREFIX, Validator


class Call(contextlib.ExitStack):
    """What one call of `train` or `resume` holds open."""

    def __init__(
        self,
        folder: RunFolder | None,
        display: Display,
        limits: Limits,
        on_row: Callback | None = None,
        fused: type[FusedLoop] | None = None,
    ) -> None:
        super().__init__()
        forks.require_unforked()
        backend.use_compile_cache()
        self.folder, self.limits, self._on_row, self._fused = folder, limits, on_row, fused
        self.clock, self.display = Clock(), display
        self.callback(self.display.close)

    def open(self, source: Any, env: Any, rules: atari.Rules) -> tuple[Source, Environment | None]:
        """The source, and the environment to evaluate in if that is another one."""
        self.enter_context(env_ownership.claimed(source, env))
        opened = sources.open_source(source, rules)
        if isinstance(opened, Dataset):
            for note in opened.notes:
                self.display.note(note)
            for warning in opened.warnings:
                self.display.warn(f"Warning: {warning}")
        else:
            self.callback(opened.close)
            if env is source or (isinstance(env, str) and env == opened.id):
                return opened, opened
        if env is None:
            return opened, None
        try:
            other = Environment(env, rules)
        except Exception as error:
            if isinstance(error, InputError) or isinstance(opened, Dataset):
                raise
            raise InputError(
                f"Making env beside the open source raised {error!r}. If there can be only one "
                "instance, leave env out, or make one object and give wrappers of it for both."
            ) from error
        return opened, self.enter_context(contextlib.closing(other))

    def join(self, address: str | None) -> int:
        """The cores that workers can have."""
        with self.clock.phase("environment"):
            return self.enter_context(cluster.connected(address)) if address else processor.cores()

    def configure(
        self,
        algo: Algorithm,
        source: Source,
        env: Environment | None,
        task: Task,
        seed: int,
        options: Options,
    ) -> Config:
        sources.declare_info(algo, task, source, env)
        cores, note = self.join(options.cluster), self.display.note
        with self.clock.phase("environment"):
            workers = worker_count.count(source, algo.plan(), task.steps, options, cores, note)
        options = dataclasses.replace(options, workers=workers)
        with self.clock.phase("compile"):
            return configuration.configure(algo, source, env, task, seed, options, note)

    def session(
        self,
        config: Config,
        source: Source,
        env: Environment | None,
        *,
        resuming: bool,
        earlier: Run | None = None,
        mixed: Dataset | None = None,
    ) -> Session:
        folder, clock, display, options = self.folder, self.clock, self.display, config.options
        env = env or (source if isinstance(source, Environment) else None)
        sources.declare_info(config.algo, config.task, source, env)
        given_env = env.source if env else None
        if not options.eval_every:
            env = None
        if env:
            require_fit(config.task, env)
        elif self.limits.stop_at_return is not None:
            raise InputError(
                "stop_at_return needs evaluations. Set eval_every, and give an environment to "
                "evaluate in (--env) if the source is a dataset."
            )
        data, held_out = source if isinstance(source, Dataset) else mixed, None
        if isinstance(source, Dataset) and options.validation:
            source, held_out = source.split(options.validation, seed=config.seed)
        pool = None
        if options.workers and isinstance(source, Environment):
            with clock.phase("environment"):
                pool = worker_count.start(
                    source, config.algo.plan().num_envs, options, display.warn
                )
            self.callback(pool.close)
        loop = assembly.build(config, source, clock, mixed, pool, self._fused)
        self.callback(loop.close)
        display.note(assembly.describe(config, source))
        if isinstance(source, Environment):
            self._mark_training(source)
        for note in flattened_images(config.algo, loop.program.task):
            display.note(note)
        if isinstance(loop, HostLoop) and loop.collector.acting.note:
            display.note(loop.collector.acting.note)
        with clock.phase("compile"):
            validator = Validator(loop.program, loop.device, held_out) if held_out else None
        with clock.phase("evaluation"):
            evaluator = self._evaluator(config, source, env) if env else None

        summary = None
        if folder and resuming:
            summary = self._restore(loop, folder, config)
        else:
            loop.begin(config.seed)
            if earlier:
                fine_tuning.take_over(loop, earlier)
            if folder:
                self.enter_context(folder.locked())
                folder.require_unused()
        schedule = loop.program.schedule
        if not schedule.updates_after(schedule.iterations_for(config.steps)):
            display.note(
                "The run ends before its first update. Raise steps or lower learning_starts."
            )

        names = loop.metric_names
        names += [PREFIX + name for name in names if validator]
        names += ["eval_normalised"] * bool(env and env.game)
        names += ["eval_q"] * bool(env and gives_mean_q(config.algo, config.task))
        names += ["eval_prediction_error"] * bool(env and config.task.planning)
        recorder = Recorder(
            config, folder, clock, names, loop.replay_bytes, summary, data, given_env
        )
        self.callback(recorder.close)
        return Session(
            config, loop, recorder, evaluator, validator, display, self.limits, self._on_row
        )

    def _mark_training(self, source: Environment) -> None:
        self.enter_context(sharing.training_in(source.in_use))
        if wrapper := source.normaliser:
            self.display.warn(
                f"{wrapper} keeps its statistics in each copy of the environment. The saved policy "
                "lacks them, and any other copy has its own. Scale by fixed constants instead, or "
                "use PPO's normalise_observations and normalise_rewards."
            )

    def _evaluator(self, config: Config, source: Source, env: Environment) -> Evaluator:
        in_training = list(source.in_use) if isinstance(source, Environment) else []
        episodes = config.options.eval_episodes
        evaluator = Evaluator(config.task, env, episodes, config.seed, training_envs=in_training)
        if evaluator.borrows_training_env:
            self.display.note(
                "Evaluation shares the one instance of the environment with training. After each "
                "evaluation, the open episode is played again if it repeats exactly from its seed, "
                "and is otherwise truncated (--eval-every 0: no evaluation)."
            )
        return evaluator

    def _restore(self, loop: Loop, folder: RunFolder, config: Config) -> dict[str, Any]:
        with self.clock.phase("checkpoint"):
            arrays, summary = folder.read_checkpoint(self.display.note)
        schedule = loop.program.schedule
        if schedule.iterations_for(config.steps) < schedule.iterations_for(summary["steps"]):
            raise InputError(
                f"steps is the new total, and the run has already done {summary['steps']:,}. "
                "Give a larger number."
            )
        if not loop.restore(arrays):
            why = "could not be played again from their seeds and actions"
            self.display.note(
                f"The open episodes {'of actors are not saved' if schedule.actors else why}, so "
                "new ones begin, and the run will differ from one that was never stopped."
            )
        if loop.iteration == schedule.iterations_for(config.steps):
            self.display.note(
                "The run is already complete. To extend it, give a larger total of steps."
            )
        return summary
