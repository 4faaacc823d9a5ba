"""Making a run short enough to try, without changing what a step or an update costs."""

import contextlib
import dataclasses
from dataclasses import dataclass, field
from typing import Any, Self

from fulltilt.core import settings
from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.errors import InputError
from fulltilt.data.dataset import Dataset
from fulltilt.engine import flops
from fulltilt.engine.loops import host_frames
from fulltilt.engine.program import Program
from fulltilt.runs.options import Options
from fulltilt.training.setup import memory_budget, sources
from fulltilt.training.setup.loop_choice import schedule_of
from fulltilt.training.setup.sources import Source

_ITERATION_SECONDS, _WARM_UP_STEPS, _REPLAY_BYTES = 1.0, 64, 200_000_000
_MOST_UPDATES = 300
# The fraction of the peak FLOP/s that is assumed, to guess the length of an iteration.
_USUAL_EFFICIENCY = 0.4


@dataclass(frozen=True)
class Downscaling:
    """How a trial shrinks a run: shorter rollouts, an earlier start and a smaller replay buffer.

    Settings are found by their usual names and by `Setting.cost`. One that is missing is not cut.
    """

    # What rollout_length is divided by, and the most that some other settings may be.
    divisor: int = 1
    caps: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(
        cls, algo: Algorithm, source: Source, options: Options, step_seconds: float, peak: float
    ) -> Self:
        """Aims at iterations of a second, given an environment step's time and the peak FLOP/s."""
        if isinstance(source, Dataset):
            return cls()
        plan, caps = algo.plan(), {}
        task = Task(
            *sources.spaces_of(source), plan.steps, None, sources.planning_for(algo, source)
        )
        program = Program(algo, task, schedule_of(plan, "stepped"), "float32")
        memory_budget.require_countable(algo, program.schedule)
        rate, steps = _USUAL_EFFICIENCY * peak, program.schedule.steps_per_iteration
        if plan.uses_replay:
            # This comes first, since a buffer must hold the warm-up.
            fewest = 2 * steps if plan.replay_samplers[0].reads_sequences else 0
            caps["learning_starts"] = max(_WARM_UP_STEPS, fewest)
            compress = host_frames.is_chosen(options.compress, plan, task.observations)
            size = memory_budget.replay_bytes(dataclasses.replace(program, compress=compress))
            if size > _REPLAY_BYTES:
                caps["buffer_size"] = max(plan.buffer_size * _REPLAY_BYTES // size, 4 * steps)
        seconds = steps * step_seconds + plan.rollout_length * flops.of_acting(program) / rate
        if plan.expensive_acting:
            updates = _ITERATION_SECONDS * rate / flops.of_stage(program, 0)
            for name in settings.costing(type(algo), "updates")[:1]:
                caps[name] = max(1, min(int(updates), _MOST_UPDATES))
        elif plan.on_policy and not plan.unrolls:
            seconds += flops.of_learning(program, 1) / rate
        else:
            return cls(caps=caps)
        divisor = 1
        while seconds / divisor > _ITERATION_SECONDS and 2 * divisor <= plan.rollout_length:
            divisor *= 2
        return cls(divisor, caps)

    def changes(self, algo: Algorithm) -> dict[str, object]:
        """The smaller settings, without any that the algorithm refuses."""
        made: dict[str, Any] = {}

        def attempt(name: str, value: int) -> bool:
            with contextlib.suppress(InputError):
                dataclasses.replace(algo, **made | {name: value}).plan()
                made[name] = value
            return name in made

        length, divisor = getattr(algo, "rollout_length", 0), self.divisor
        while length and divisor > 1 and not attempt("rollout_length", max(1, length // divisor)):
            divisor //= 2
        for name, cap in self.caps.items():
            if hasattr(algo, name):
                value = getattr(algo, name)
                # A count of updates that is zero leaves their number to another setting.
                is_open = not value and name in settings.costing(type(algo), "updates")
                attempt(name, cap if is_open else min(value, cap))
        return made
