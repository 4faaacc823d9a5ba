"""What a sweep was asked to do, as group.json keeps it for the runs that have yet to begin."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fulltilt.core import spelling
from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.errors import InputError
from fulltilt.core.vocabulary import hint
from fulltilt.data.dataset import Dataset
from fulltilt.envs.adapters.selection import EnvLike
from fulltilt.runs import config
from fulltilt.runs.config import GivenAlgorithm, Origin
from fulltilt.runs.options import Options
from fulltilt.runs.run import Run
from fulltilt.sweeps.grid import Grid, Member, sweepable
from fulltilt.system import backend
from fulltilt.training.request import DataLike, ResumeRequest, RunRequest
from fulltilt.training.setup import loop_choice, memory_budget, sources
from fulltilt.training.setup.resume import recorded_source
from fulltilt.training.setup.sources import Source

_SOURCES = ("source", "env", "offline_data")


@dataclass(frozen=True)
class SweepSpec:
    """The request that a sweep's runs have in common, and the grid of their differences."""

    request: RunRequest
    grid: Grid
    # The source, and any `env` and `offline_data`, as they are recorded.
    origins: dict[str, Origin]
    # Those of them that are files, which each run reads for itself.
    files: dict[str, Origin]
    vectorised: bool

    @classmethod
    def of(
        cls,
        request: RunRequest,
        seeds: int,
        over: Mapping[str, Sequence[object]],
        vectorise: bool | None,
    ) -> Self:
        """A new sweep. Mistakes that every run would meet are found here, before any starts."""
        grid = Grid(request.seed, seeds, _checked(over, request.algo))
        # Workers are each run's own. With a cluster, it is the runs that are sent there.
        on_ray, request = request.options.cluster, request.changed(cluster=None)
        with contextlib.ExitStack() as stack:
            given = {name: x for name in _SOURCES if (x := getattr(request, name)) is not None}
            given["source"] = request.source
            opened = {name: _open(x, request.options, stack) for name, x in given.items()}
            origins = {name: sources.origin_of(x) for name, x in opened.items()}
            asked = (request.changed(**x.changes) for x in grid.members if x.seed == request.seed)
            loops = {_loop_of(one, opened["source"]) for one in asked}
            if not (grid.over or on_ray):
                _require_room(request, opened["source"])
        files = {name: origin for name, origin in origins.items() if origin.path}
        # Only paths are sent to the runs, and not the datasets that are in memory.
        paths: dict[str, Any] = {name: origin.path for name, origin in files.items()}
        request = dataclasses.replace(request, **paths)
        request = request.changed(start_from=_folder_of(request.start_from))
        fused = loops <= {"dataset", "compiled"} and request.options.devices in (None, 1)
        if vectorise and (on_ray or not fused):
            raise InputError(
                "vectorise is for a dataset or a compiled environment, on one device of this "
                "machine. Leave it out, and each run has a process of its own."
            )
        if vectorise is None:
            on_cpu = on_ray or backend.find_devices(request.options.device)[0].platform == "cpu"
            vectorise = fused and not on_cpu
        return cls(request, grid, origins, files, vectorise)

    def to_json(self) -> dict[str, object]:
        request = self.request
        return {
            "format": config.FORMAT,
            **config.algorithm_to_json(request.algo),
            "grid": dataclasses.asdict(self.grid),
            "origins": {name: dataclasses.asdict(x) for name, x in self.origins.items()},
            "start_from": request.start_from,
            "planned_steps": request.steps,
            "steps": None,
            "options": dataclasses.asdict(request.options),
            "vectorised": self.vectorised,
            "failures": {},
        }

    @classmethod
    def from_json(cls, data: dict[str, Any], given: ResumeRequest) -> Self:
        config.require_format(data)
        origins = {name: Origin(**data["origins"][name]) for name in data["origins"]}
        found: dict[str, Any] = {"source": None}
        files = {}
        for name, origin in origins.items():
            found[name] = getattr(given, name)
            if found[name] is None:
                found[name] = recorded_source(name, origin)
            if origin.path and isinstance(found[name], str | os.PathLike):
                files[name] = dataclasses.replace(origin, path=str(Path(found[name]).resolve()))
        request = RunRequest(
            config.algorithm_from_json(data, given.algo),
            options=Options(**data["options"]),
            steps=data["planned_steps"],
            start_from=data["start_from"],
            **found,
        )
        moved = {name: x for name in ("device", "kernels") if (x := getattr(given, name))}
        request = request.changed(**moved)
        return cls(request, Grid(**data["grid"]), origins, files, data["vectorised"])

    def request_of(self, member: Member) -> RunRequest:
        return self.request.changed(**member.changes, seed=member.seed)


def changed_settings(algo: GivenAlgorithm, member: Member) -> GivenAlgorithm:
    """`algo` with one run's values of the swept settings. A class takes those from the folder."""
    if not isinstance(algo, Algorithm):
        return algo
    changes = {name: x for name, x in member.changes.items() if hasattr(algo, name)}
    return dataclasses.replace(algo, **changes)


def _open(source: EnvLike | DataLike, options: Options, stack: contextlib.ExitStack) -> Source:
    opened = sources.open_source(source, options.atari)
    return (
        opened if isinstance(opened, Dataset) else stack.enter_context(contextlib.closing(opened))
    )


def _loop_of(request: RunRequest, source: Source) -> str:
    plan = sources.adapt_to_source(request.algo, source, lambda _: None).plan()
    return loop_choice.loop_name(source, plan, request.options)


def _require_room(request: RunRequest, source: Source) -> None:
    """Refuses seeds that cannot fit once, here, and not in each of their processes."""
    algo = sources.adapt_to_source(request.algo, source, lambda _: None)
    task = Task(*sources.spaces_of(source), algo.plan().steps)
    memory_budget.require_room_to_act(algo, task, source, request.options)


def _checked(over: object, algo: Algorithm) -> dict[str, list[object]]:
    """The grid, with each setting under its own name and each value as the setting stores it."""
    if not isinstance(over, Mapping):
        raise InputError(f'over is {over!r}. Give a dict, such as {{"gamma": [0.9, 0.99]}}.')
    known = sweepable(type(algo))
    found = {}
    for name, values in over.items():
        if name not in known and name in type(algo).__dataclass_fields__:
            raise InputError(
                f"{name} holds code, which a sweep's folder cannot record. Make a sweep for each."
            )
        if name not in known:
            raise InputError(
                f"{type(algo).__name__} has no setting {name!r} to sweep."
                f"{hint(str(name), known) or ' `fulltilt train ALGO --help` lists them.'}"
            )
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise InputError(f"The sweep over {name} is {values!r}. Give a list of values.")
        found[name] = [known[name].checked(value, name) for value in values]
    return spelling.respelled(found, {name: field.name for name, field in known.items()})


def _folder_of(start: Run | str | os.PathLike[str] | None) -> str | None:
    if start is None:
        return None
    if (path := start.path if isinstance(start, Run) else start) is None:
        raise InputError("A group starts from a run's folder. Train that run with out= first.")
    return str(Path(path).expanduser().resolve())
