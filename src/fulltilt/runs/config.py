"""config.json: everything that decides a run."""

import dataclasses
import importlib.metadata
import platform
from dataclasses import dataclass
from typing import Any, Self

from fulltilt import __version__, algos
from fulltilt.core.actions import ActionSpec
from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.errors import InputError
from fulltilt.core.planning import Planning
from fulltilt.core.spaces import ObservationSpec
from fulltilt.data.dataset import Dataset
from fulltilt.envs import varied
from fulltilt.runs.options import Options

FORMAT = 1


@dataclass(frozen=True)
class Origin:
    """Where experience or evaluation episodes come from."""

    name: str
    # An environment id or a file, if the origin can be opened again without running code.
    id: str | None = None
    path: str | None = None
    checksum: int | None = None
    # How the file was read: the keywords of `Dataset.load`.
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)

    def load(self, moved_to: Any = None) -> Dataset:
        path = moved_to or self.path
        assert path is not None
        return Dataset.load(path, **self.reading)


@dataclass(frozen=True)
class Config:
    algo: Algorithm
    task: Task
    source: Origin
    evaluation: Origin | None
    loop: str
    seed: int
    # The total last asked for. `task.steps` stays at the one first planned.
    steps: int
    options: Options
    # For a run that started from another: that run's name, and the dataset mixed into replay.
    start: str | None = None
    offline_data: Origin | None = None

    def to_json(self) -> dict[str, Any]:
        libraries = ("jax", "jaxlib", "equinox", "optax", "gymnasium", "numpy")
        return {
            "format": FORMAT,
            **algorithm_to_json(self.algo),
            "source": dataclasses.asdict(self.source),
            "evaluation": dataclasses.asdict(self.evaluation) if self.evaluation else None,
            "start": self.start,
            "offline_data": dataclasses.asdict(self.offline_data) if self.offline_data else None,
            "loop": self.loop,
            "seed": self.seed,
            "steps": self.steps,
            "planned_steps": self.task.steps,
            "options": dataclasses.asdict(self.options),
            "observations": dataclasses.asdict(self.task.observations),
            "actions": dataclasses.asdict(self.task.actions),
            "planner_hints": self.task.planning and self.task.planning.hints(),
            "versions": {
                "fulltilt": __version__,
                "python": platform.python_version(),
                **{name: importlib.metadata.version(name) for name in libraries},
            },
        }

    @classmethod
    def from_json(cls, data: dict[str, Any], algo: Algorithm | None) -> Self:
        require_format(data)
        algo = algo or algorithm_from_json(data)
        task = Task(
            ObservationSpec.from_json(data["observations"]),
            ActionSpec.from_json(data["actions"]),
            data["planned_steps"],
        )
        if hints := data.get("planner_hints"):
            reward = varied.reward_of(data["source"]["id"])
            planning = Planning(reward, **{name: tuple(x) for name, x in hints.items()})
            task = dataclasses.replace(task, planning=planning)
        return cls(
            algo,
            task,
            Origin(**data["source"]),
            Origin(**data["evaluation"]) if data["evaluation"] else None,
            data["loop"],
            data["seed"],
            data["steps"],
            # A run from before there were kernels keeps its rounding.
            Options(**{"kernels": "plain", **data["options"]}),
            data["start"],
            Origin(**data["offline_data"]) if data["offline_data"] else None,
        )


def require_format(data: dict[str, Any]) -> None:
    if data["format"] != FORMAT:
        raise InputError(
            f"The run has format {data['format']}, and this version reads format {FORMAT}. "
            "Upgrade fulltilt."
        )


def algorithm_from_json(data: dict[str, Any]) -> Algorithm:
    if data["algorithm"] not in algos.CLASSES:
        raise InputError(
            f"The run was made with {data['algorithm']}, and fulltilt never imports code that a "
            "folder names. Open it in Python, and give the algorithm again with algo=."
        )
    if data["settings"].get("encoder"):
        raise InputError(
            f"The run has an encoder of its own, {data['settings']['encoder']}, and fulltilt never "
            "imports code that a folder names. Open it in Python, and give the algorithm again "
            "with algo=."
        )
    return algos.named(data["algorithm"])(**data["settings"])


def algorithm_to_json(algo: Algorithm) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [plain(item) for item in value]
        if isinstance(value, bool | int | float | str | None):
            return value
        return getattr(value, "__qualname__", None) or repr(value)

    settings = {field.name: plain(getattr(algo, field.name)) for field in dataclasses.fields(algo)}
    return {"algorithm": algos.name_of(algo), "settings": settings}
