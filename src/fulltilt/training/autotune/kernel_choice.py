"""Whether a run uses the native kernels, and with which instructions."""

from typing import cast

from fulltilt.core.errors import InputError
from fulltilt.engine import flops
from fulltilt.engine.program import Program
from fulltilt.kernels import instructions, library
from fulltilt.kernels.building import BuildError
from fulltilt.kernels.instructions import PLAIN
from fulltilt.kernels.library import Native
from fulltilt.runs.options import STEPS, ResolvedKernels
from fulltilt.runs.progress import Note
from fulltilt.system import fallbacks, target
from fulltilt.system.jax_internals import UnavailableError

# The least `Program.update_cost` for kernels. Two layers of 64 at batch 64 come to twice this.
_LEAST_WORK = 3_000_000
# `update_cost` times a run's updates. From here on the kernels save more time than building takes.
_WORK_THAT_REPAYS_BUILDING = 3.5e12
# Below this fraction of the FLOPs, what the kernels leave to XLA needs no thread pool.
_LITTLE = 0.05


def are_worthwhile(program: Program) -> bool:
    return program.schedule.plan.expensive_acting or program.update_cost >= _LEAST_WORK


def choose(asked: str, program: Program, note: Note) -> ResolvedKernels:
    """The kernels of a new run. They change the rounding, so no timing decides them."""
    if asked != "auto":
        return cast(ResolvedKernels, required(asked, note))
    names = instructions.runnable() if are_worthwhile(program) else []
    # They are not built in the background, since a repeat of this run would then round differently.
    if names and not (any(map(library.is_ready, names)) or _repays_building(program)):
        note(
            "The run is too short to repay building the native kernels, and goes without. "
            f"A longer one builds them for all later runs, and so does --kernels {names[0]}."
        )
        names = []
    return cast(ResolvedKernels, _best(names, note))


def already_built(asked: str, program: Program) -> str:
    """The kernels to time a CPU with, beside a GPU. None is built, since the GPU may win."""
    if asked != "auto":
        return asked
    names = instructions.runnable() if are_worthwhile(program) else []
    return next(filter(library.is_ready, names), PLAIN)


def required(asked: str, note: Note) -> str:
    """Loads the kernels that the user named, or says why they cannot run."""
    if asked not in (PLAIN, *instructions.runnable()):
        raise InputError(f"kernels is {asked}, which this processor lacks. Use auto.")
    try:
        return asked if asked == PLAIN else _loaded(asked, note)
    except BuildError as error:
        raise InputError(f"kernels is {asked}, but they cannot be built. {error}") from error


def on_resuming(recorded: str, asked: str | None, note: Note) -> ResolvedKernels:
    """The kernels of a resumed run: those asked for, or the recorded ones if they run here."""
    if asked not in (None, "auto"):
        found = required(asked, note)
    elif asked is None and recorded == PLAIN:
        found = PLAIN
    else:
        kept = asked is None and recorded in instructions.runnable()
        found = _best([recorded] if kept else instructions.runnable(), note)
    if found != recorded:
        note(f"The run's kernels were {recorded} and are now {found}, so rounding will differ.")
    return cast(ResolvedKernels, found)


def for_acting(note: Note) -> Native | None:
    """The best kernels of this machine, for an inference server on one thread."""
    return of(_best(instructions.runnable(), note), "cpu", 1)


def of(name: str, platform: str, threads: int) -> Native | None:
    """The kernels of this name, or None where XLA does all the work."""
    usable = not target.takes_gpu_form(platform) and name not in (PLAIN, "auto")
    return Native(name, threads) if usable else None


def threads_for_xla(program: Program, threads: int) -> int:
    """The size of XLA's thread pool: one if the kernels do nearly all of the arithmetic.

    With a pool, XLA hands each call to another thread, which is a loss if it has little to do.
    """
    if threads == 1 or program.kernels is None or program.schedule.plan.expensive_acting:
        return threads
    try:
        left, whole = (flops.of_run(x, int(STEPS.high)) for x in (program, program.plain))
    except UnavailableError as error:
        fallbacks.report(f"XLA keeps threads that it may have no work for. {error}")
        return threads
    return 1 if left < _LITTLE * whole else threads


def _repays_building(program: Program) -> bool:
    schedule, task = program.schedule, program.task
    # `update_cost` misses most of the work of convolutions and of planning.
    if task.observations.has_image or schedule.plan.expensive_acting:
        return True
    updates = schedule.updates_after(schedule.iterations_for(task.steps))
    return updates * program.update_cost >= _WORK_THAT_REPAYS_BUILDING


def _best(names: list[str], note: Note) -> str:
    for name in names:
        try:
            return _loaded(name, note)
        except BuildError as error:
            failure = error
    if names:
        note(f"The run is slower without its native kernels. {failure}")
    return PLAIN


def _loaded(name: str, note: Note) -> str:
    library.load(name, lambda: note("Building the native kernels, once for this machine."))
    return name
