"""The arithmetic of one of fulltilt's programs, in the terms of a `Profile`."""

import dataclasses

from fulltilt.engine import flops
from fulltilt.engine.collectors import policy_runner
from fulltilt.engine.program import Program
from fulltilt.kernels import building, instructions
from fulltilt.profiling.profile import ActingCost, Profile, Tiers, UpdateCost
from fulltilt.runs.config import Config
from fulltilt.training.autotune import kernel_choice
from fulltilt.training.setup.loop_choice import schedule_of


def program_of(config: Config) -> Program | None:
    """A saved run's program, for tracing. None if it needs a reward function that is not saved."""
    if config.task.planning and not config.task.planning.reward:
        return None
    schedule = schedule_of(config.algo.plan(), config.loop)
    return Program(config.algo, config.task, schedule, config.options.precision)


def with_workload(profile: Profile, config: Config, program: Program, steps: int) -> Profile:
    """`profile` with the costs of an update, of an action, and of the `steps` that it covers."""
    options = config.options
    tiers = Tiers(options.workers, options.servers, options.shards, options.learners)
    return dataclasses.replace(
        profile,
        update=_update_cost(program, steps),
        acting=None if program.schedule.offline else _acting_cost(program),
        tiers=tiers if options.is_distributed else None,
        flops=flops.of_run(program, steps),
        notes=[*profile.notes, *_faster_kernels(config, program)],
    )


def _update_cost(program: Program, steps: int) -> UpdateCost:
    """The cost of one update of the stage that does the most arithmetic over the run."""
    schedule = program.schedule
    iterations = schedule.iterations_for(steps)
    costs = [(stage, flops.of_stage(program, i)) for i, stage in enumerate(schedule.stages)]
    stage, per_call = max(costs, key=lambda x: x[1] * schedule.calls_by(x[0], iterations))
    return UpdateCost(per_call / stage.gradient_steps, schedule.rows(stage))


def _acting_cost(program: Program) -> ActingCost:
    plan = program.schedule.plan
    # The call's overhead dominates if even four times the environments would be light work.
    light = not plan.expensive_acting and policy_runner.is_light(program, 4 * plan.num_envs)
    return ActingCost(
        flops=flops.of_acting(program) / plan.num_envs,
        num_envs=plan.num_envs,
        overhead_bound=light,
        searches=plan.expensive_acting,
    )


def _faster_kernels(config: Config, program: Program) -> list[str]:
    """A note, if the run could use better native kernels than it does."""
    options, runnable = config.options, instructions.runnable()
    can_use = options.device == "cpu" and options.devices == options.learners == 1
    if not (runnable and can_use and kernel_choice.are_worthwhile(program)):
        return []
    if options.kernels == runnable[0]:
        return []
    try:
        building.compiler()
    except building.BuildError as error:
        return [f"This processor has faster kernels, which cannot be built. {error}"]
    return [f"This processor has faster kernels than {options.kernels}: --kernels {runnable[0]}"]
