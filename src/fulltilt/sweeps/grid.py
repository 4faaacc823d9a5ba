"""Which runs a group has, and what their folders are called."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fulltilt.core import settings, spelling
from fulltilt.core.errors import InputError
from fulltilt.core.settings import Setting, checked
from fulltilt.runs.options import SEED, Options

MOST_RUNS = 10_000
SEEDS = Setting("Runs for each setting, with seeds that count up from seed.", 1, MOST_RUNS)
AT_ONCE = Setting(
    "Runs that train at one time (default: one for each core).",
    1,
    MOST_RUNS,
    aliases=("max_parallel",),
)


class Member(NamedTuple):
    changes: dict[str, Any]
    seed: int

    @property
    def label(self) -> str:
        """The same for every seed of one setting."""
        return ",".join(f"{text_of(name)}={text_of(value)}" for name, value in self.changes.items())

    @property
    def name(self) -> str:
        """Its folder, within the group's."""
        return f"{self.label}/seed-{self.seed}".lstrip("/")


@dataclass(frozen=True)
class Grid:
    first_seed: int
    seeds: int
    over: Mapping[str, Sequence[Any]]

    def __post_init__(self) -> None:
        object.__setattr__(self, "seeds", checked("seeds", self.seeds, int, SEEDS))
        checked("The last seed", self.first_seed + self.seeds - 1, int, SEED)
        for name, values in self.over.items():
            if not values or len(set(map(text_of, values))) < len(values):
                raise InputError(f"The sweep over {name} is {values}. Give each value once.")
        if (count := self.seeds * math.prod(map(len, self.over.values()))) > MOST_RUNS:
            raise InputError(
                f"That is {count:,} runs, and a group holds at most {MOST_RUNS:,}. Give fewer "
                "values or seeds."
            )

    @property
    def members(self) -> list[Member]:
        """Every setting has its first seed before any has a second."""
        return [
            Member(dict(zip(self.over, values, strict=True)), seed)
            for seed in range(self.first_seed, self.first_seed + self.seeds)
            for values in itertools.product(*self.over.values())
        ]


def sweepable(algorithm: type) -> dict[str, settings.Field]:
    """The settings and options that a sweep can vary, under every name that each is accepted by."""
    fields = {f.name: f for owner in (algorithm, Options) for f in settings.fields(owner)}
    del fields["cluster"]
    accepted = spelling.spellings({name: field.setting.aliases for name, field in fields.items()})
    return {written: fields[name] for written, name in accepted.items()}


def text_of(value: Any) -> str:
    if isinstance(value, tuple | list):
        return "x".join(map(text_of, value))
    return re.sub(r"[^\w.+-]", "_", str(value))
