"""Options of the engine. None of them is a setting of the algorithm."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from fulltilt.core.settings import Choice, Setting, validate
from fulltilt.envs.adapters.atari import Rules

Device = Literal["auto", "cpu", "gpu"]
Precision = Literal["auto", "float32", "bfloat16"]
Kernels = Literal["auto", "plain", "avx2", "avx512", "avx512-bf16"]
Side = Literal["auto", "cpu", "learner"]

STEPS = Setting("Environment steps, or updates on a dataset.", low=1, high=2**31 - 1)
SEED = Setting("Decides every random draw of the run.", high=2**32 - 1)


@dataclass(frozen=True, kw_only=True)
class Options:
    """A run records these with every None and "auto" resolved, and keeps them when it resumes."""

    device: Annotated[Device, Setting("Where to learn (auto: a GPU if it is quicker).")] = "auto"
    precision: Annotated[
        Precision,
        Setting(
            "Operands of large matrix products while learning (auto: bfloat16 for large "
            "networks that learn from a dataset, on a CPU with instructions for it)."
        ),
    ] = "auto"
    kernels: Annotated[
        Kernels,
        Choice(
            "Native code for networks on a CPU; xla or plain: none (auto: the best that the "
            "processor has, unless the network is tiny or there is no C++ compiler).",
            synonyms=(("xla", "plain"),),
        ),
    ] = "auto"
    threads: Annotated[
        int | None,
        Setting(
            "CPU threads for learning (default: from a timing, or by the network's size).", 1, 1024
        ),
    ] = None
    act_on: Annotated[
        Side,
        Setting(
            "In a Gymnasium environment: act on one CPU thread, or on the learner's device (auto: "
            "from a timing, if the policy is large).",
            aliases=("actor_device",),
        ),
    ] = "auto"
    devices: Annotated[
        int | None,
        Setting("Devices that share each batch (default: all, unless the update is small).", low=1),
    ] = None
    inference_device: Annotated[
        bool | None,
        Setting("Serve workers from a device of its own (default: if large, and there are two)."),
    ] = None
    workers: Annotated[
        int | None,
        Setting("Processes that step the environments; 0: this one (default: from a timing)."),
    ] = None
    cluster: Annotated[
        str | None, Setting("Run the workers on Ray: the head's HOST:PORT, auto, or local.")
    ] = None
    worker_timeout: Annotated[
        float, Setting("Seconds without an answer after which a worker counts as hung.", low=0.1)
    ] = 60.0
    worker_restarts: Annotated[int, Setting("Times that each worker may be restarted.")] = 3
    twin: Annotated[
        bool, Setting("Train on the compiled twin of an id that has one.", aliases=("jax_env",))
    ] = True
    lag: Annotated[
        int | None,
        Setting(
            "Most updates by which acting may trail learning in a Gymnasium environment; 0 gives "
            "the strict order (default: 64 off-policy, 0 on-policy; with an algorithm that learns "
            "from unrolls, workers then keep their own pace).",
            aliases=("max_policy_lag",),
        ),
    ] = None
    eval_every: Annotated[
        int | None,
        Setting(
            "Steps between evaluations; 0: never (default: a tenth of the run, or a twentieth "
            "with validation; a planner's is at the end)."
        ),
    ] = None
    eval_episodes: Annotated[int, Setting("Episodes in each evaluation.", low=1)] = 10
    log_every: Annotated[
        int | None, Setting("Steps between rows of metrics (default: 1% of the run).", low=1)
    ] = None
    validation: Annotated[
        float, Setting("Share of a dataset's episodes that is held out, to validate on.", high=0.9)
    ] = 0.0
    patience: Annotated[
        int | None, Setting("Stop after this many validations with no improvement.", low=1)
    ] = None
    stream: Annotated[
        bool | None,
        Setting("Keep a dataset off the device, and send it batches (default: if it is large)."),
    ] = None
    offline_share: Annotated[
        float,
        Setting(
            "When fine-tuning, the share of each batch from the earlier dataset.",
            high=0.99,
            aliases=("offline_ratio",),
        ),
    ] = 0.5
    checkpoint_seconds: Annotated[float, Setting("Seconds between checkpoints.")] = 120.0
    compress: Annotated[
        bool | None, Setting("Keep replay's images compressed on the host (default: where it can).")
    ] = None
    sticky_actions: Annotated[
        float, Setting("Atari: chance that a frame repeats the last action.", high=1)
    ] = Rules.sticky_actions
    noops: Annotated[
        int, Setting("Atari: a game starts with fewer idle frames than this, at random.", high=1000)
    ] = Rules.noops
    life_loss: Annotated[
        bool, Setting("Atari: tell the learner that a lost life is a termination.")
    ] = Rules.life_loss
    clip_rewards: Annotated[bool, Setting("Atari: clip the learner's rewards to -1 and 1.")] = (
        Rules.clip_rewards
    )

    @property
    def atari(self) -> Rules:
        return Rules(self.sticky_actions, self.noops, self.life_loss, self.clip_rewards)

    def __post_init__(self) -> None:
        validate(self)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Reasons to stop early. They hold for one call, and a resumed run does not inherit them."""

    stop_at_return: Annotated[
        float | None, Setting("Stop once an evaluation's mean return reaches this.", low=-math.inf)
    ] = None
    max_seconds: Annotated[float | None, Setting("Stop after this many seconds.")] = None

    def __post_init__(self) -> None:
        validate(self)
