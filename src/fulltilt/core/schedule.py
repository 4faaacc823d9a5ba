"""Schedules: settings that change over a run, as plain data."""

import math
import numbers
from typing import Any, Literal, Self, get_args

import numpy as np

from fulltilt.core.errors import InputError

Shape = Literal["linear", "cosine", "exponential"]


class Schedule(float):
    """A value for a rate or a coefficient that moves from `start` to `end`, and then stays there.

    It follows the fraction of the planned steps that the run has taken. So it resumes exactly, and
    it does not jump back when a finished run is extended. As a number, it is `start`. As text, it
    is "SHAPE:START:END", and then optionally ":END_FRACTION" and ":WARMUP_FRACTION".

    Args:
        start: The first value.
        end: The last value.
        shape: "linear", "cosine", or "exponential", for which neither value may be 0.
        end_fraction: The fraction of the run after which it has reached `end`.
        warmup_fraction: Over this fraction of the run it first rises from 0 to `start`.

    Example:
        >>> ft.PPO(learning_rate=ft.Schedule(3e-4, 0), ent_coef="cosine:0.02:0.001")
    """

    start: float
    end: float
    shape: Shape
    end_fraction: float
    warmup_fraction: float

    def __new__(
        cls,
        start: float,
        end: float = 0.0,
        shape: Shape = "linear",
        end_fraction: float = 1.0,
        warmup_fraction: float = 0.0,
    ) -> Self:
        given = {
            "start": start,
            "end": end,
            "end_fraction": end_fraction,
            "warmup_fraction": warmup_fraction,
        }
        for name, value in given.items():
            if not isinstance(value, numbers.Real) or not math.isfinite(value):
                raise InputError(f"A schedule's {name} is {value!r}. Use a finite number.")
        if shape not in get_args(Shape):
            shapes = ", ".join(get_args(Shape))
            raise InputError(f"A schedule's shape is {shape!r}. Use one of: {shapes}.")
        if not 0 <= warmup_fraction < end_fraction <= 1:
            raise InputError(
                f"A schedule has warmup_fraction={warmup_fraction} and end_fraction="
                f"{end_fraction}. Use 0 <= warmup_fraction < end_fraction <= 1."
            )
        if shape == "exponential" and start * end <= 0:
            raise InputError(
                f"An exponential schedule cannot go from {start} to {end}. Use two values of the "
                "same sign that are not 0, or another shape."
            )
        schedule = super().__new__(cls, start)
        vars(schedule).update({name: float(value) for name, value in given.items()}, shape=shape)
        return schedule

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """The schedule that the text describes, or None if it does not look like one.

        RL Baselines3 Zoo's "lin_0.001" is a straight line to 0.
        """
        text = text.strip().lower()
        shape, *values = (f"linear:{text[4:]}:0" if text.startswith("lin_") else text).split(":")
        try:
            start, end, *fractions = map(float, values)
        except ValueError:
            return None
        return cls(start, end, shape, *fractions) if len(fractions) <= 2 else None  # type: ignore[arg-type]

    def at(self, progress: Any) -> Any:
        """The value when this fraction of the run is done. It takes a number or a JAX array."""
        xp = progress.__array_namespace__() if hasattr(progress, "__array_namespace__") else np
        length = self.end_fraction - self.warmup_fraction
        done = xp.clip((progress - self.warmup_fraction) / length, 0, 1)
        if self.shape == "cosine":
            done = (1 - xp.cos(math.pi * done)) / 2
        if self.shape == "exponential":
            value = self.start * (self.end / self.start) ** done
        else:
            value = (1 - done) * self.start + done * self.end
        if self.warmup_fraction:
            value = value * xp.minimum(progress / self.warmup_fraction, 1)
        return value

    def _between(self, start: Any, end: Any) -> Self:
        """The same shape between other ends, which may be traced. As a number it is NaN."""
        schedule = float.__new__(type(self), math.nan)
        vars(schedule).update(vars(self), start=start, end=end)
        return schedule

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.start, self.end, self.shape, self.end_fraction, self.warmup_fraction

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and vars(self) == vars(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.__getnewargs__())

    def __repr__(self) -> str:
        values = [self.start, self.end, self.end_fraction, self.warmup_fraction]
        if not self.warmup_fraction:
            values = values[: 2 if self.end_fraction == 1 else 3]
        return ":".join([self.shape, *(repr(value).removesuffix(".0") for value in values)])


def is_zero(coefficient: Any) -> bool:
    """Whether a setting is the plain number 0, so that its term can be left out of the program.

    A setting is a JAX array, which `if` cannot test, if it has a schedule, is swept in a vectorised
    sweep, or is one of the algorithm's `traced_settings`.

    Example:
        >>> if not is_zero(self.entropy_weight):
        ...     loss -= self.entropy_weight * entropy
    """
    return isinstance(coefficient, int | float) and coefficient == 0
