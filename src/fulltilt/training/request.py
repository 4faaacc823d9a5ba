"""What a user asks for: a new run, or more of an earlier one."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from fulltilt.core.algorithm import Algorithm
from fulltilt.core.errors import InputError
from fulltilt.core.keywords import require_options
from fulltilt.core.settings import by_field_name, checked, spellings
from fulltilt.runs.config import GivenAlgorithm
from fulltilt.runs.options import SEED, STEPS, Device, Kernels, Options


@dataclass(frozen=True)
class Request:
    """The arguments of `train` that decide a run."""

    algo: Algorithm
    source: Any
    options: Options
    steps: int | None = None
    seed: int = 0
    env: Any = None
    start_from: Any = None
    offline_data: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.algo, Algorithm):
            raise InputError(
                f"{self.algo!r} is not an algorithm. Give one such as ft.SAC(), with brackets."
            )
        if self.steps is not None:
            object.__setattr__(self, "steps", checked("steps", self.steps, int, STEPS))
        object.__setattr__(self, "seed", checked("seed", self.seed, int, SEED))
        if self.offline_data is not None and self.start_from is None:
            raise InputError("offline_data is for fine-tuning. Give start_from too.")

    @classmethod
    def of(cls, algo: Algorithm, source: Any, keywords: dict[str, Any]) -> Self:
        options, own = _names(Options), _names(cls)[3:]
        require_options(keywords, [*spellings(Options), *own], algo)
        keywords = by_field_name(Options, keywords)
        chosen = Options(**{k: v for k, v in keywords.items() if k in options})
        return cls(algo, source, chosen, **{k: v for k, v in keywords.items() if k in own})

    def changed(self, **changes: Any) -> Self:
        """Each name is an option of the engine, one of this class's, or else a setting."""
        options = {name: changes.pop(name) for name in _names(Options) if name in changes}
        own = {name: changes.pop(name) for name in _names(Request)[3:] if name in changes}
        return dataclasses.replace(
            self,
            algo=dataclasses.replace(self.algo, **changes),
            options=dataclasses.replace(self.options, **options),
            **own,
        )


@dataclass(frozen=True)
class Resumption:
    """The arguments of `resume` that decide a run. None means what the folder recorded."""

    steps: int | None = None
    source: Any = None
    env: Any = None
    algo: GivenAlgorithm = None
    offline_data: Any = None
    device: Device | None = None
    cluster: str | None = None
    kernels: Kernels | None = None

    def __post_init__(self) -> None:
        if self.kernels is not None:
            object.__setattr__(self, "kernels", Options(kernels=self.kernels).kernels)


def _names(owner: type) -> list[str]:
    return [field.name for field in dataclasses.fields(owner)]
