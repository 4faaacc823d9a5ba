"""All the agents of one copy as a single observation and a single action.

To workers, to seeding and to resuming, a copy is then like any other environment.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from fulltilt.core.actions import ActionSpec
from fulltilt.core.agents import Agents
from fulltilt.core.spaces import ObservationSpec, Part, Parts
from fulltilt.core.step_spec import InfoPart, MaskPart, StepSpec

# The flags of an agent's status. With none, this step did not concern it.
ACTS, TERMINATED, TRUNCATED = 1, 2, 4


class GroupView(NamedTuple):
    """One group's part of a batch, with a row for each of its agents in each copy."""

    # The latest that each has seen, and then its declared `info`.
    observation: Parts
    # What this step gave it.
    reward: np.ndarray
    status: np.ndarray


class JointLayout:
    """`declared` is the `info` that the algorithm reads."""

    def __init__(self, agents: Agents, declared: Sequence[InfoPart]) -> None:
        self.agents = agents
        info = tuple(part for part in declared if not isinstance(part, MaskPart))
        plain = (StepSpec(group.observations, group.actions, info) for group in agents.groups)
        pairs = list(zip(agents.groups, plain, strict=True))
        self.group_specs = [spec.with_mask() if group.masked else spec for group, spec in pairs]
        parts = []
        for group, spec in zip(agents.groups, self.group_specs, strict=True):
            count = len(group.agents)
            own = (*spec.parts, Part(("reward",), "real", ()), Part(("status",), "pixels", ()))
            parts.append([_for_each(count, group.name, part) for part in own])
        self._part_slices = _slices([len(own) for own in parts])
        sizes = [len(group.agents) * group.actions.size for group in agents.groups]
        self._action_slices = _slices(sizes)
        # Actions cross in the algorithm's units. A discrete one is a whole number.
        actions = ActionSpec.of(spaces.Box(-np.inf, np.inf, (sum(sizes),)))
        self.spec = StepSpec(ObservationSpec(tuple(itertools.chain(*parts))), actions)

    def view(self, index: int, parts: Parts) -> GroupView:
        """Views of a batch's arrays, for the group with this index."""
        *seen, reward, status = (
            x.reshape(-1, *x.shape[2:]) for x in parts[self._part_slices[index]]
        )
        return GroupView(tuple(seen), reward, status)

    def actions_of(self, index: int, joint: np.ndarray) -> np.ndarray:
        like = self.agents.groups[index].actions.empty(0)
        return joint[:, self._action_slices[index]].reshape(-1, *like.shape[1:]).astype(like.dtype)

    @staticmethod
    def joined(actions: Sequence[np.ndarray], copies: int) -> np.ndarray:
        return np.concatenate([own.reshape(copies, -1) for own in actions], 1, dtype=np.float32)

    def before_any_report(self) -> Parts:
        """One copy's arrays. Every value is in its space, and every mask allows everything."""
        parts = self.spec.empty_parts(1)
        for index, spec in enumerate(self.group_specs):
            for part, array in zip(spec.parts, self.view(index, parts).observation, strict=True):
                if part is spec.mask:
                    array[:] = 1
                elif part.kind == "discrete":
                    array[:] = np.reshape(part.starts, part.shape)
        return parts


def _for_each(count: int, group: str, part: Part) -> Part:
    plain = Part((group, *part.path), part.kind, (count, *part.shape))
    return dataclasses.replace(plain, starts=part.starts * count, sizes=part.sizes * count)


def _slices(sizes: Sequence[int]) -> list[slice]:
    return [slice(*x) for x in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
