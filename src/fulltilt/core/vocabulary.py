"""Advice for an unknown setting: fulltilt's counterpart of it, or that there is none.

The foreign names are those of Stable-Baselines3 2.9, sb3-contrib 2.9 and d3rlpy 2.8. One that
means exactly what a setting means is that setting's alias, and gets here only for other algorithms.
"""

import difflib
from collections.abc import Collection
from typing import NamedTuple


class Counterpart(NamedTuple):
    """fulltilt's name for a foreign setting, and how its value differs."""

    name: str
    difference: str = ""
    # The translation holds only for algorithms that have this setting too.
    only_with: str | None = None


_ONE_RATE = (Counterpart("learning_rate", "which is the step size of all the networks"),)
_CRITICS_RATE = "which is the critics' step size, and the actor's unless that has its own"
_OPTIMISER = (Counterpart("optimiser", "which makes an Optax transformation"),)
_WIDTHS = (Counterpart("hidden", "which gives the widths of the hidden layers"),)
_NETWORK = (*_WIDTHS, Counterpart("width", "which is the size of each token"))
_UPDATES = "which counts the updates for each step of one environment"
_HELD_NOISE = (Counterpart("noise_hold_steps", "which holds the ordinary noise for so many steps"),)
_RUN_FOLDER = (
    Counterpart("out", "the run folder, which holds the metrics and TensorBoard's events"),
)

# The first translation that the algorithm has is the one that is offered.
_TRANSLATIONS: dict[str, tuple[Counterpart | str, ...]] = {
    # n_steps has one meaning on-policy and another off-policy, and a third in d3rlpy.
    "n_steps": (
        Counterpart("rollout_length", only_with="gae_lambda"),
        Counterpart("rollout_length", only_with="trace_decay"),
        Counterpart(
            "n_step",
            "the rewards that are summed before bootstrapping (d3rlpy's n_steps, the length of the "
            "run, is {steps})",
        ),
        Counterpart("steps", "the length of the run"),
    ),
    "total_timesteps": ("steps",),
    "n_timesteps": ("steps",),
    "timesteps": ("steps",),
    "n_envs": ("num_envs",),
    "lr": ("learning_rate",),
    "discount": ("gamma",),
    "batch_size": ("minibatch_size",),
    "n_epochs": ("epochs",),
    "clip_range": ("clip",),
    "ent_coef": (
        "entropy_weight",
        Counterpart("initial_temperature", "which is only where the learned weight starts"),
    ),
    "vf_coef": ("value_weight",),
    "target_kl": ("max_kl",),
    "normalize_advantage": ("normalise_advantages",),
    "use_sde": _HELD_NOISE,
    "sde_sample_freq": _HELD_NOISE,
    "replay_buffer_class": (Counterpart("hindsight", "which is on or off, for HerReplayBuffer"),),
    "replay_buffer_kwargs": ("hindsight_goals",),
    "n_sampled_goal": ("hindsight_goals",),
    "goal_selection_strategy": ("hindsight_strategy",),
    "cg_max_steps": ("cg_iterations",),
    "line_search_max_iter": ("line_search_tries",),
    "train_freq": ("rollout_length",),
    "gradient_steps": (Counterpart("updates_per_step", _UPDATES),),
    "action_noise": (Counterpart("exploration_noise", "the standard deviation of Gaussian noise"),),
    "target_policy_noise": ("target_noise",),
    "exploration_fraction": ("exploration_share",),
    "exploration_final_eps": ("final_epsilon",),
    "target_update_interval": (
        Counterpart("target_period", "which counts updates, and not steps"),
    ),
    "policy_kwargs": _NETWORK,
    "net_arch": _NETWORK,
    "activation_fn": ("activation",),
    "ortho_init": ("orthogonal_init",),
    "log_std_init": ("initial_log_std",),
    "lstm_hidden_size": ("memory_size",),
    "optimizer_class": _OPTIMISER,
    "features_extractor_class": ("encoder",),
    "n_stack": ("history",),
    "frame_stack": ("history",),
    "norm_obs": ("normalise_observations",),
    "norm_reward": ("normalise_rewards",),
    "eval_freq": (Counterpart("eval_every", "which counts steps over all environments"),),
    "n_eval_episodes": ("eval_episodes", "episodes"),
    "eval_env": ("env",),
    "reward_threshold": ("stop_at_return",),
    "log_interval": (Counterpart("log_every", "which counts steps"),),
    "save_freq": (Counterpart("checkpoint_seconds", "which counts seconds"),),
    "tensorboard_log": _RUN_FOLDER,
    "verbose": (Counterpart("quiet", "which is the opposite"),),
    "progress_bar": (Counterpart("quiet", "which is the opposite"),),
    # d3rlpy's.
    "actor_learning_rate": _ONE_RATE,
    "critic_learning_rate": (
        Counterpart("learning_rate", _CRITICS_RATE, only_with="actor_learning_rate"),
        Counterpart("learning_rate", _ONE_RATE[0].difference, only_with="num_critics"),
    ),
    "optim_factory": _OPTIMISER,
    "actor_optim_factory": _OPTIMISER,
    "critic_optim_factory": _OPTIMISER,
    "encoder_factory": _NETWORK,
    "actor_encoder_factory": _WIDTHS,
    "critic_encoder_factory": ("critic_hidden", *_WIDTHS),
    "hidden_units": _WIDTHS,
    "n_critics": ("num_critics",),
    "target_smoothing_sigma": ("target_noise",),
    "target_smoothing_clip": ("target_noise_clip",),
    "update_actor_interval": ("policy_delay",),
    "actor_beta": ("actor_penalty",),
    "critic_beta": ("critic_penalty",),
    "weight_temp": ("beta",),
    "lam": (Counterpart("beta", "which is 1 / lam"), "gae_lambda"),
    "alpha": ("conservative_weight",),
    "alpha_threshold": ("target_gap",),
    "n_action_samples": ("action_samples",),
    "max_q_backup": ("max_backup",),
    "action_flexibility": ("threshold",),
    "policy_type": (Counterpart("stochastic", "which is on or off"),),
    "context_size": (Counterpart("context", only_with="layers"),),
    "num_heads": (Counterpart("heads", only_with="layers"),),
    "num_layers": ("layers",),
    "attn_dropout": ("dropout",),
    "resid_dropout": ("dropout",),
    "embed_dropout": ("dropout",),
    "observation_scaler": (Counterpart("scale_observations", "which is on or off"),),
    "reward_scaler": (Counterpart("scale_rewards", "which is on or off"),),
    "n_steps_per_epoch": ("eval_every",),
    "update_start_step": ("learning_starts",),
    "random_steps": (Counterpart("learning_starts", "which also delays the first update"),),
    "update_interval": (Counterpart("updates_per_step", _UPDATES),),
    "n_updates": (Counterpart("updates_per_step", _UPDATES),),
    "n_trials": ("eval_episodes", "episodes"),
    "eval_n_trials": ("eval_episodes", "episodes"),
    "logging_steps": ("log_every",),
    "save_interval": (Counterpart("checkpoint_seconds", "which counts seconds"),),
    "experiment_name": _RUN_FOLDER,
    "show_progress": (Counterpart("quiet", "which is the opposite"),),
}
_WITHOUT_COUNTERPART = {
    *("policy", "use_sde_at_warmup", "clip_range_vf", "exploration_initial_eps"),
    *("optimize_memory_usage", "rollout_buffer_class"),
    *("rollout_buffer_kwargs", "stats_window_size", "n_critic_updates", "sub_sampling_factor"),
    *("line_search_shrinking_factor", "temp_learning_rate", "alpha_learning_rate", "initial_alpha"),
    *("soft_q_backup", "q_func_factory", "action_scaler", "compile_graph", "share_encoder"),
    "max_timestep",
}
# Names of fulltilt's own that are spelt almost alike, and mean different things.
_UNRELATED = {"noise", "noisy"}


def hint(name: str, known: Collection[str], *, flags: bool = False) -> str:
    """A sentence, after a space, that says what to use for `name` among `known`, or else "".

    Names have underscores. With `flags`, the sentence spells them as on the command line.
    """

    def spelt(word: str) -> str:
        return "--" + word.replace("_", "-") if flags else word

    name = name.lower()
    for entry in _TRANSLATIONS.get(name, ()):
        ours = Counterpart(entry) if isinstance(entry, str) else entry
        if ours.name in known and (ours.only_with is None or ours.only_with in known):
            difference = ours.difference.format(steps=spelt("steps"))
            advice = f" Use {spelt(ours.name)}"
            return f"{advice}, {difference}." if difference else f"{advice}."
    if name == "hindsight":
        return " It is for algorithms that replay transitions. Use sac, td3 or dqn, for example."
    if name in _TRANSLATIONS or name in _WITHOUT_COUNTERPART:
        return " Nothing here corresponds to it."
    meant = _mistyped(name, known)
    return f" Did you mean {spelt(meant)}?" if meant else ""


def _mistyped(name: str, known: Collection[str]) -> str | None:
    """The known name that is a typo away. One that merely looks alike is another setting."""

    def typos(other: str) -> int:
        blocks = difflib.SequenceMatcher(None, name, other).get_matching_blocks()
        return max(len(name), len(other)) - sum(block.size for block in blocks)

    # A different first letter makes a different word, as with beta and eta.
    alike = [x for x in known if x[:1] == name[:1] and {name, x} != _UNRELATED]
    closest = min(alike, key=typos, default=None)
    allowed = 2 if len(name) >= 10 else 1
    return closest if closest and typos(closest) <= allowed else None
