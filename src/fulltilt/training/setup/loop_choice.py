"""Which loop trains a run, and on what schedule."""

from fulltilt.core.plan import Plan
from fulltilt.data.dataset import Dataset
from fulltilt.engine import unroll_batching
from fulltilt.engine.schedule import UpdateSchedule
from fulltilt.runs.config import LoopName
from fulltilt.runs.options import Options
from fulltilt.training.setup.sources import Source


def loop_name(source: Source, plan: Plan, options: Options) -> LoopName:
    if isinstance(source, Dataset):
        return "dataset"
    if options.servers:
        return "actors"
    may_lag = allows_asynchronous_workers(plan) and options.lag is None and not source.agents
    if options.workers and may_lag:
        return "actors"
    # Workers step the real environment, never its JAX port.
    use_port = options.twin and not options.workers
    return "stepped" if source.compiled(use_port) is None else "compiled"


def allows_asynchronous_workers(plan: Plan) -> bool:
    # Unrolls then arrive from any environments. A buffer of single steps would join those of
    # different ones, since it takes a whole row of environments at a time.
    return bool(plan.unrolls) and all(sampler.reads_sequences for sampler in plan.replay_samplers)


def schedule_of(plan: Plan, loop: LoopName) -> UpdateSchedule:
    if loop == "actors":
        return UpdateSchedule(plan, offline=False, actors=True)
    return UpdateSchedule(unroll_batching.for_synchronous_envs(plan), offline=loop == "dataset")
