"""The interface between experience and an update."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from fulltilt.core.experience import Rollout
from fulltilt.core.step_spec import Steps, StepSpec
from fulltilt.replay.buffer import ReplayBuffer


class Sampler(ABC):
    """A way to draw batches from replay, or from a dataset. Subclass it as a frozen dataclass.

    A batch is made in three steps, so that data on the device, on the host and on disk all give
    the very same batches:

    1. `select` decides which steps, under JAX. It may read rewards, flags and `info`.
    2. `gather` reads the other columns of those steps, from NumPy or JAX arrays alike.
    3. `decode` turns stored observations into the algorithm's, on the learner's device.

    To change only which transitions are drawn, subclass `TransitionSampler` and override `draw`.
    """

    # The items in a batch: transitions, windows or sequences. None means a whole rollout.
    batch_size: int | None

    # Whether the batch is the newest rollout, and not drawn from replay.
    on_policy: ClassVar[bool] = False
    # Whether each call draws a small part of what is stored.
    draws_batches: ClassVar[bool] = True
    # Whether batches are long runs of consecutive steps, which compression then keeps together.
    reads_sequences: ClassVar[bool] = False
    # Whether replay may keep images compressed. The batch must then have `observation`,
    # `next_observation` and `reward` fields, and `select` must give slots.
    allows_compression: ClassVar[bool] = False
    # If it cannot read a dataset, the reason, as the rest of "The algorithm learns from".
    why_not_offline: ClassVar[str | None] = None
    buffer_type: ClassVar[type] = ReplayBuffer
    # Whether replay keeps a priority for each slot, which the update sets through its metrics.
    prioritised: bool = False
    # Whether replay keeps the extras that `act` returns.
    extras: bool = False
    # Whether the update reads the recurrent state only at the start of each unroll. Inference
    # servers then send no other.
    first_memory_only: bool = False

    @abstractmethod
    def select(
        self, buffer: Any, spec: StepSpec, size: int, key: PRNGKeyArray
    ) -> tuple[Any, Int[Array, " size"] | None]:
        """Chooses `size` items. Returns any pytree for `gather`, and the slot of each item."""

    @abstractmethod
    def gather(self, steps: Any, selection: PyTree, spec: StepSpec) -> PyTree:
        """Reads the batch from `buffer.rows`. The selection may have an extra leading axis."""

    @abstractmethod
    def decode(self, batch: PyTree, spec: StepSpec) -> PyTree:
        """The batch that the update is given."""

    def sample(
        self, buffer: Any, spec: StepSpec, size: int, key: PRNGKeyArray
    ) -> tuple[Any, Int[Array, " size"] | None]:
        """A batch that is not yet decoded, and its slots, from a buffer on the device."""
        selection, slots = self.select(buffer, spec, size, key)
        return self.gather(buffer.rows, selection, spec), slots

    @property
    def steps_per_item(self) -> int:
        """The steps that the networks see for each item of a batch."""
        return 1

    @property
    def steps_spanned(self) -> int:
        """The steps from an item's first observation to its last next observation."""
        return self.steps_per_item

    def with_dataset_columns(self, steps: Steps) -> Steps:
        """Adds columns such as `return_to_go` to a dataset's steps, which have one leading axis."""
        return steps

    # The rest lays replay out. A plan's first replay sampler does that for all of its stages.

    def to_store(self, rollout: Rollout, spec: StepSpec) -> Any:
        """What `add` is given of a rollout, whose observations are as they are stored."""
        return Steps(
            observation=rollout.step.observation,
            action=rollout.action,
            reward=rollout.reward,
            terminated=rollout.terminated,
            truncated=rollout.truncated,
            next_observation=rollout.next_observation,
            info=rollout.step.info,
            next_info=rollout.next_info,
            extras=None if spec.extras is None else rollout.extras,
        )

    def buffer_rows(self, spec: StepSpec, steps_per_env: int, num_envs: int) -> Any:
        """The shapes of the rows that hold so many steps of each environment."""
        return ReplayBuffer.shapes(spec, steps_per_env, num_envs)

    def empty_buffer(self, rows: PyTree, memory: PyTree, prioritised: bool) -> Any:
        """A buffer with rows of these shapes. `memory` is every environment's recurrent state."""
        return ReplayBuffer.empty(rows, prioritised=prioritised)

    def add(self, buffer: Any, steps: Any) -> Any:
        return buffer.add(steps)
