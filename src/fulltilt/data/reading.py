"""What a user can say about how to read a file. All of it is optional."""

import math
import shlex
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from fulltilt.core.errors import InputError, nearest
from fulltilt.core.settings import Setting, fields, validate

MINARI_ID = r"([\w.-]+/)+[\w.-]+-v\d+"

Names = tuple[str, ...]
Endings = Literal["auto", "terminated", "truncated", "by-length"]


@dataclass(frozen=True, kw_only=True)
class Reading:
    observation_columns: Annotated[
        Names, Setting("The observation. Any list of columns takes patterns such as 'temp_*'.")
    ] = ()
    next_observation_columns: Annotated[
        Names, Setting("What each step led to (default: the episode's next row).")
    ] = ()
    action_columns: Annotated[Names, Setting("The action.")] = ()
    reward_column: Annotated[str | None, Setting("The reward.")] = None
    episode_columns: Annotated[Names, Setting("What identifies an episode.")] = ()
    order_column: Annotated[str | None, Setting("A count of steps, or a time.")] = None
    terminated_column: Annotated[str | None, Setting("Set where no reward can follow.")] = None
    truncated_column: Annotated[str | None, Setting("Set where an episode was cut short.")] = None
    done_column: Annotated[str | None, Setting("Set at an ending of either kind.")] = None
    probability_column: Annotated[
        str | None, Setting("The chance that the logged action had, or a list for all actions.")
    ] = None
    log_probability_column: Annotated[str | None, Setting("The log of that chance.")] = None
    ignore_columns: Annotated[Names, Setting("Columns to leave out.")] = ()
    action_kind: Annotated[
        Literal["auto", "discrete", "continuous"], Setting("What the actions are.")
    ] = "auto"
    action_count: Annotated[
        int | None,
        Setting("Discrete actions are 0 to this less 1, whichever the log holds.", 1, 2**24),
    ] = None
    action_bounds: Annotated[
        tuple[float, ...],
        Setting("Low and high of continuous actions: one pair, or one for each.", low=-math.inf),
    ] = ()
    endings: Annotated[
        Endings,
        Setting(
            "What episodes' endings are (by-length: time limits where several share the greatest "
            "length, else terminations)."
        ),
    ] = "auto"
    time_limit: Annotated[
        int | None,
        Setting("Episodes are cut after this many steps, where nothing marks it.", 1, 2**63 - 1),
    ] = None
    reward_shift: Annotated[bool, Setting("Each row holds the reward of the action before.")] = (
        False
    )
    decimal: Annotated[Literal["auto", "point", "comma"], Setting("A CSV's decimal mark.")] = "auto"
    missing: Annotated[
        Names, Setting("Values that mean no reading: -9999, or temp=-1 for one column.")
    ] = ()
    skip_bad_rows: Annotated[
        bool, Setting("Cut the episode at a row with an unusable cell, and go on.")
    ] = False
    layout: Annotated[
        Literal["auto", "episodes", "environments"],
        Setting("Two leading axes in a .npz are (episode, step) or (step, environment)."),
    ] = "auto"

    def __post_init__(self) -> None:
        validate(self)

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        known = [field.name for field in fields(Reading)]
        for name in given.keys() - known:
            raise InputError(f"{name} is not a way to read a file.{nearest(name, known)}")
        return cls(**given)

    def given(self) -> dict[str, Any]:
        values = {field: getattr(self, field.name) for field in fields(Reading)}
        return {field.name: value for field, value in values.items() if value != field.default}

    def ignoring(self, *names: str) -> str:
        """The flag that leaves these columns out, as well as those that are left out already."""
        return written("ignore_columns", *self.ignore_columns, *names)

    def missing_in(self, column: str) -> list[str]:
        """The values that mean no reading in this column."""
        pairs = (text.rpartition("=") for text in self.missing)
        own = [value for name, _, value in pairs if name.casefold() == column.casefold()]
        return [*self.missing, *own]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def written(name: str, *values: str) -> str:
    """A flag with its values, as they are typed in a shell."""
    return shlex.join([flag(name), *values])
