"""The one interface behind which each kind of environment is opened, stepped and described."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from fulltilt.core.errors import InputError
from fulltilt.core.step_spec import StepSpec
from fulltilt.envs.batch import EnvBatch
from fulltilt.envs.interfaces import GymEnv, Renderer
from fulltilt.envs.reader import Reading
from fulltilt.system import messages

if TYPE_CHECKING:
    from fulltilt.envs.agents.adapter import AgentsAdapter
    from fulltilt.envs.jax_env import BatchedJaxEnv, JaxEnv

# From a number of copies and what they must report, to the open copies.
MakeBatch = Callable[[int, StepSpec], EnvBatch]


class Adapter(ABC):
    """One kind of environment. Only the two spaces and `open_batch` have no default.

    Attributes:
        observation_space: Of one copy.
        action_space: Of one copy.
        max_episode_steps: The time limit, if there is one.
        num_envs: The number of copies, if it cannot be chosen.
        deterministic: Whether an episode depends only on its seed and its actions. Evaluation
            then plays several copies side by side.
        reference_scores: The returns of random play and of an expert. Evaluation then also
            reports a normalised score, which is 0 for the first and 1 for the second.
        evaluation_epsilon: The probability of a uniformly random discrete action in evaluation.
        bytes_per_copy: About the least memory that a copy takes, so that a run which cannot fit
            is refused before it starts.
        preset: The name of the algorithms' presets that suit it. A run with default settings
            points to that preset.
        render_fps: Steps per second in a video.
    """

    observation_space: gym.Space
    action_space: gym.Space
    max_episode_steps: int | None = None
    num_envs: int | None = None
    deterministic: bool = False
    reference_scores: tuple[float, float] | None = None
    evaluation_epsilon: float = 0.0
    bytes_per_copy: int = 2_000
    preset: str | None = None
    render_fps: float = 30

    # The rest is for fulltilt's own adapters.

    # Whether `open_batch` gives new copies each time, and not the one object that it was handed.
    makes_copies = True
    # Whether one call steps many copies, so that workers gain little if they step synchronously.
    natively_batched = False
    # False spares it the reset that looks for action masks.
    may_have_action_masks = True
    # How Gymnasium would make it, if it was made from an id.
    gym_spec: EnvSpec | None = None
    # The sets of dynamics that it has beside the one for training.
    num_test_sets = 0
    # The Gymnasium objects that `open_batch` has handed out.
    envs_in_use: Sequence[GymEnv] = ()
    # If it has several agents, the adapter that plays them all on the host. That may be itself.
    agents: "AgentsAdapter | None" = None

    @property
    def described(self) -> object:
        """The user's own object, whose attributes and class describe the environment."""
        return self

    @abstractmethod
    def open_batch(self, count: int, spec: StepSpec) -> EnvBatch:
        """`count` copies that step together. The caller closes the batch."""

    def open_for_episodes(self, count: int, spec: StepSpec, *, may_share: bool) -> list[EnvBatch]:
        """`count` copies, in one batch or several, that each play one whole episode at a time.

        With `may_share`, the copy that is already in use serves if no other can be made.
        """
        return [self.open_batch(count, spec)]

    def worker_factory(self) -> MakeBatch | None:
        """A function that opens copies in another process, or None if that cannot be done."""
        return None

    def open_spare(self, spec: StepSpec) -> EnvBatch:
        """One copy as a worker would make it, to be timed and then closed."""
        make = self.worker_factory()
        assert make is not None
        return make(1, spec)

    @contextlib.contextmanager
    def probe(self, spec: StepSpec) -> Iterator[EnvBatch]:
        """Copies to be reset once before any others are opened, to see what they report."""
        with contextlib.closing(self.open_batch(self.num_envs or 1, spec)) as batch:
            yield batch

    def find_action_masks(self, spec: StepSpec) -> str | None:
        """Where it keeps its masks, if it has any. The first is checked."""
        with self.probe(spec.with_mask()) as batch:
            return mask_source_of(batch)

    def compiled_env(self) -> "JaxEnv | BatchedJaxEnv | None":
        """The environment as JAX functions, if it is written so."""
        return None

    def find_attribute(self, name: str) -> Any:
        """An attribute of the environment, or None if it has none of that name."""
        return getattr(self.described, name, None)

    def on_test_set(self, number: int) -> contextlib.AbstractContextManager[None]:
        """Switches the open copies to a test set, for the episodes that begin meanwhile."""
        return contextlib.nullcontext()

    def for_video(self) -> "Adapter":
        """The adapter whose copies `renderer` can draw."""
        return self

    def renderer(self, batch: EnvBatch) -> Renderer | None:
        """The object whose `render()` draws the first copy of `batch`, or None if there is none."""
        return None

    def release(self) -> None:  # noqa: B027
        """Closes what it holds open beside its batches."""

    def normalised(self, score: float) -> float | None:
        """A return on the scale of `reference_scores`, if there are any."""
        if self.reference_scores is None:
            return None
        random, expert = self.reference_scores
        return (score - random) / (expert - random)


def mask_source_of(batch: EnvBatch) -> str | None:
    """Resets a batch whose spec has a mask, and says where it found the masks, if anywhere."""
    batch.reader.configure(Reading(if_no_masks="allow"), messages.warn)
    batch.reset(dict.fromkeys(range(batch.count), 0))
    return batch.reader.mask_source


def required_space(env: object, name: str) -> gym.Space:
    space = getattr(env, name, None)
    if not isinstance(space, gym.Space):
        raise InputError(
            f"{type(getattr(env, 'unwrapped', env)).__name__} has no {name} from Gymnasium. Set "
            "it in __init__, to a space such as gymnasium.spaces.Box or Discrete."
        )
    return space
