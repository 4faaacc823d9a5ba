"""The options for reading a dataset."""

import math
import shlex
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from fulltilt.core.errors import InputError
from fulltilt.core.settings import Setting, fields, from_keywords, validate

MINARI_ID = r"([\w.-]+/)+[\w.-]+-v\d+"

Names = tuple[str, ...]
Endings = Literal["auto", "terminated", "truncated", "by-length"]


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The keywords of `Dataset.load`, and the flags of every command that reads a dataset."""

    observation_columns: Annotated[
        Names, Setting("The observation's columns. Lists take patterns such as 'temp_*'.")
    ] = ()
    next_observation_columns: Annotated[
        Names, Setting("The next observation's columns (default: the episode's next row).")
    ] = ()
    action_columns: Annotated[Names, Setting("The action's columns.")] = ()
    reward_column: Annotated[str | None, Setting("The reward's column.")] = None
    reward: Annotated[
        str | None, Setting("The reward as a formula over columns, such as '-abs(level - 50)'.")
    ] = None
    categories: Annotated[
        Names, Setting("Columns of text or codes to observe as categories, beside the others.")
    ] = ()
    fill_missing: Annotated[
        Literal["previous", "median", "mean", "zero"] | None,
        Setting("How to fill an observed column's gaps, which are also marked for the policy."),
    ] = None
    one_step: Annotated[
        bool, Setting("Each row is a whole episode, as in a log of recommendations.")
    ] = False
    episode_columns: Annotated[Names, Setting("The columns that identify an episode.")] = ()
    order_column: Annotated[str | None, Setting("The column of step counts or times.")] = None
    terminated_column: Annotated[
        str | None, Setting("The termination flag: no reward can follow.")
    ] = None
    truncated_column: Annotated[
        str | None, Setting("The truncation flag: cut short, as by a time limit.")
    ] = None
    done_column: Annotated[str | None, Setting("The done flag: terminated or truncated.")] = None
    probability_column: Annotated[
        str | None,
        Setting("The behaviour policy's probability of the logged action, or a list for all."),
    ] = None
    log_probability_column: Annotated[str | None, Setting("The log of that probability.")] = None
    ignore_columns: Annotated[Names, Setting("Columns to leave out.")] = ()
    action_kind: Annotated[
        Literal["auto", "discrete", "continuous"], Setting("The kind of action space.")
    ] = "auto"
    action_count: Annotated[
        int | None,
        Setting("The number of discrete actions, from 0, whichever the log holds.", 1, 2**24),
    ] = None
    action_bounds: Annotated[
        tuple[float, ...],
        Setting("Low and high of continuous actions: one pair, or one for each.", low=-math.inf),
    ] = ()
    endings: Annotated[
        Endings,
        Setting(
            "Whether episodes end in terminations or truncations, overriding the done flags "
            "(by-length: truncations where several share the greatest length, else terminations)."
        ),
    ] = "auto"
    time_limit: Annotated[
        int | None,
        Setting("Truncate episodes after this many steps, where no flag does.", 1, 2**63 - 1),
    ] = None
    reward_shift: Annotated[bool, Setting("Each row holds the reward of the action before.")] = (
        False
    )
    decimal: Annotated[Literal["auto", "point", "comma"], Setting("A CSV's decimal mark.")] = "auto"
    missing: Annotated[
        Names, Setting("Values that mean no reading: -9999, or temp=-1 for one column.")
    ] = ()
    skip_bad_rows: Annotated[
        bool, Setting("Truncate the episode at a row with an unusable cell, and go on.")
    ] = False
    sheet: Annotated[str | None, Setting("The sheet of a workbook that has several.")] = None
    layout: Annotated[
        Literal["auto", "episodes", "environments"],
        Setting("Two leading axes in a .npz are (episode, step) or (step, environment)."),
    ] = "auto"

    def __post_init__(self) -> None:
        validate(self)
        if self.reward is not None and self.reward_column:
            raise InputError("reward and reward_column both give the reward. Leave one out.")

    @classmethod
    def of(cls, given: dict[str, object]) -> Self:
        """Builds the options from keywords, and refuses an unknown one with a suggestion."""
        return from_keywords(cls, given)

    def given(self) -> dict[str, object]:
        """The options that differ from their defaults."""
        values = {field: getattr(self, field.name) for field in fields(ReadOptions)}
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
    """The command-line flag of an option."""
    return "--" + name.replace("_", "-")


def written(name: str, *values: str) -> str:
    """A flag with its values, as they are typed in a shell."""
    return shlex.join([flag(name), *values])
