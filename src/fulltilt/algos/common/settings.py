"""Settings that several algorithms have. One idea has one name, one range and one help text."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import optax
from jaxtyping import ArrayLike, PRNGKeyArray

from fulltilt.extend import Algorithm, Count, InputError, Setting

Hidden = Annotated[tuple[int, ...], Count("Widths of each network's hidden layers.", low=1)]
CNN = Annotated[
    Literal["canonical", "data-efficient", "resnet"],
    Setting("The convolutional network for images.", aliases=("cnn",)),
]
History = Annotated[
    int,
    Setting("Consecutive observations that are stacked.", 1, 1000, aliases=("frame_stack",)),
]
Memory = Annotated[Literal["none", "lstm"], Setting("The policy's recurrent core.")]
MemorySize = Annotated[int, Count("Width of the LSTM.", low=1, aliases=("lstm_size",))]
ScaleObservations = Annotated[
    bool, Setting("Standardise observations by the dataset's statistics, if there is one.")
]

BatchSize = Annotated[int, Count("Transitions in each update.", low=1)]
LearningRate = Annotated[float, Setting("The optimiser's step size.", low=1e-12)]
ActorLearningRate = Annotated[
    float | None, Setting("The actor's own step size (default: learning_rate).", low=1e-12)
]
CriticLearningRate = Annotated[
    float | None, Setting("The critic's own step size (default: learning_rate).", low=1e-12)
]
AnnealLearningRate = Annotated[
    bool, Setting("Lower the learning rate linearly over the planned steps.")
]
AdamEpsilon = Annotated[float, Setting("Added to Adam's denominator.", low=1e-12)]
MaxGradNorm = Annotated[float, Setting("Clip the gradient's global norm to this (0: never).")]

Gamma = Annotated[float, Setting("The discount factor.", high=1)]
GaeLambda = Annotated[float, Setting("Lambda of generalised advantage estimation.", high=1)]
NStep = Annotated[int, Setting("Steps in each n-step return.", low=1, high=100)]
Tau = Annotated[float, Setting("Polyak coefficient of the target networks.", high=1)]
TargetPeriod = Annotated[
    int,
    Count("Updates between copies to the target network.", 1, aliases=("target_update_period",)),
]
EntropyWeight = Annotated[float, Setting("Weight of the entropy bonus.", aliases=("ent_coef",))]
ValueWeight = Annotated[float, Setting("Weight of the value loss.", aliases=("vf_coef",))]

BufferSize = Annotated[int, Count("Transitions in the replay buffer, over all environments.", 1)]
LearningStarts = Annotated[
    int, Setting("Steps before the first update. A new run takes them with random actions.")
]
UpdatesPerStep = Annotated[
    float, Setting("Updates for each environment step; may be a fraction.", low=1e-4, high=10_000)
]
NumEnvs = Annotated[int, Count("Copies of the environment that are stepped side by side.", low=1)]
RolloutLength = Annotated[int, Count("Steps in each environment between rounds of updates.", low=1)]
UnrollLength = Annotated[int, Count("Steps in each unroll.", low=1)]
UnrollBatchSize = Annotated[int, Count("Unrolls in each update.", low=1)]

_OF_ADAM = ("adam_betas", "adam_epsilon", "weight_decay")


@dataclass(frozen=True, kw_only=True)
class CommonSettings(Algorithm):
    """The settings that every built-in algorithm has.

    Attributes:
        encoder: A function of (shape, key) that returns an Equinox module for one observation.
            Each network gets its own, before its dense layers.
        optimiser: In place of the fused Adam: a function from a learning rate to an Optax
            transformation, such as `optax.radam`, or a transformation that has its own rate.
    """

    encoder: Callable[[Any, PRNGKeyArray], Any] | None = None
    optimiser: (
        Callable[[ArrayLike], optax.GradientTransformation] | optax.GradientTransformation | None
    ) = None
    adam_betas: Annotated[
        tuple[float, ...], Setting("Decay rates of Adam's two moments.", high=0.999999)
    ] = (0.9, 0.999)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.encoder is not None and not callable(self.encoder):
            raise InputError("encoder takes a function of (shape, key) that returns a module.")
        if len(self.adam_betas) != 2:
            raise InputError(f"adam_betas is {self.adam_betas}. Give two, such as (0.9, 0.999).")
        if self.optimiser is not None:
            _require_usable_optimiser(self)


def _require_usable_optimiser(settings: CommonSettings) -> None:
    """Refuses what is no Optax optimiser, and settings that the optimiser would override."""
    given = settings.optimiser
    has_own_rate = isinstance(given, optax.GradientTransformation)
    if not has_own_rate and not (
        callable(given) and isinstance(given(1.0), optax.GradientTransformation)
    ):
        raise InputError(
            f"optimiser is {given!r}. Give a function from a learning rate to an Optax "
            "transformation, such as optax.radam, or a transformation."
        )
    for field in dataclasses.fields(settings):
        if getattr(settings, field.name) == field.default:
            continue
        if field.name in _OF_ADAM:
            raise InputError(
                f"{field.name} is a setting of the built-in Adam, which optimiser replaces. Leave "
                f"it at {field.default}, and give the value to your optimiser."
            )
        if has_own_rate and field.name.endswith("learning_rate"):
            raise InputError(
                f"{field.name} would have no effect, since the optimiser given has its own rate. "
                "Give a function of the rate, such as optimiser=optax.radam, or leave it out."
            )
