"""Settings that several algorithms have. One idea has one name, one range and one help text."""

from typing import Annotated, Literal

from fulltilt.core.settings import Count, Setting

Hidden = Annotated[tuple[int, ...], Count("Widths of each network's hidden layers.", low=1)]
BatchSize = Annotated[int, Count("Transitions in each update.", low=1)]
LearningRate = Annotated[float, Setting("Adam's step size.", low=1e-12)]
AnnealLearningRate = Annotated[
    bool, Setting("Lower the learning rate linearly over the planned steps.")
]
Gamma = Annotated[float, Setting("Discount of future rewards.", high=1)]
GaeLambda = Annotated[float, Setting("Decay of the advantage's trace.", high=1)]
Tau = Annotated[float, Setting("Share by which a target network moves at each move.", high=1)]
MaxGradNorm = Annotated[float, Setting("Limit on the norm of the gradient (0: none).")]
BufferSize = Annotated[int, Count("Transitions that replay holds, over all environments.", low=1)]
LearningStarts = Annotated[int, Setting("Steps before the first update; at random, in a new run.")]
UpdatesPerStep = Annotated[
    float, Setting("Updates for each environment step; may be a fraction.", low=1e-4, high=10_000)
]
NumEnvs = Annotated[int, Count("Environments stepped side by side.", low=1)]
History = Annotated[
    int, Setting("Consecutive observations that the networks see at once.", low=1, high=1000)
]
ScaleObservations = Annotated[
    bool, Setting("Standardise observations by the dataset's statistics, if there is one.")
]
RolloutLength = Annotated[int, Count("Steps in each environment between rounds of updates.", low=1)]
Memory = Annotated[Literal["none", "lstm"], Setting("What the policy remembers an episode with.")]
MemorySize = Annotated[int, Count("Width of that memory.", low=1)]
AdamEpsilon = Annotated[float, Setting("Added to Adam's divisor.", low=1e-12)]
TargetPeriod = Annotated[int, Count("Updates between copies to the target.", low=1)]
