"""The peers in the race, with their published settings.

Stable-Baselines3 and SBX have those of the RL Baselines3 Zoo (Raffin, 2020), and Rejax those in its
own repository's configs. Rejax runs only on gymnax's environments.
"""

from typing import Any, NamedTuple

import fulltilt as ft

SB3, SBX, REJAX = "Stable-Baselines3", "SBX", "Rejax"


class Peer(NamedTuple):
    library: str
    algorithm: str
    settings: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.library} {self.algorithm}"


def zoo_ppo(n_timesteps: int = 1_000_000, **settings: Any) -> Peer:
    return Peer(SB3, "PPO", {"n_timesteps": n_timesteps, **settings})


def sbx_ppo(**settings: Any) -> Peer:
    """In short trials SBX beat Stable-Baselines3 on Walker2d, and matched it on LunarLander."""
    return zoo_ppo(**settings)._replace(library=SBX)


def rejax_ppo(**settings: Any) -> Peer:
    sizes = {"num_envs": 5, "num_steps": 100, "num_epochs": 5, "num_minibatches": 5}
    rest = {"learning_rate": 7.5e-4, "max_grad_norm": 0.5, "total_timesteps": 100_000}
    return Peer(REJAX, "PPO", {"agent_kwargs": {"activation": "tanh"}} | sizes | rest | settings)


MUJOCO_SAC = Peer(SBX, "SAC", {"n_timesteps": 1_000_000, "learning_starts": 10_000})
WIDE = {"log_std_init": -2, "ortho_init": False, "activation_fn": "relu", "net_arch": [256, 256]}

PEERS = {
    "CartPole": [
        zoo_ppo(
            100_000,
            n_envs=8,
            n_steps=32,
            batch_size=256,
            gae_lambda=0.8,
            gamma=0.98,
            n_epochs=20,
            learning_rate=1e-3,
            clip_range=0.2,
            falling=["learning_rate", "clip_range"],
        ),
        rejax_ppo(),
    ],
    "Acrobot": [
        zoo_ppo(normalize=True, n_envs=16, n_steps=256, gae_lambda=0.94, n_epochs=4),
        rejax_ppo(normalize_observations=True),
    ],
    "Pendulum": [
        Peer(SBX, "SAC", {"n_timesteps": 20_000, "learning_rate": 1e-3}),
        Peer(
            REJAX,
            "SAC",
            {
                "agent_kwargs": {"activation": "swish"},
                "buffer_size": 10_000,
                "fill_buffer": 256,
                "batch_size": 256,
                "learning_rate": 0.01,
                "total_timesteps": 10_000,
                "polyak": 0.98,
                "normalize_observations": True,
            },
        ),
    ],
    "LunarLander": [
        sbx_ppo(n_envs=16, n_steps=1024, gae_lambda=0.98, gamma=0.999, n_epochs=4, ent_coef=0.01),
        Peer(
            SBX,
            "DQN",
            {
                "n_timesteps": 100_000,
                "learning_rate": 6.3e-4,
                "batch_size": 128,
                "buffer_size": 50_000,
                "learning_starts": 0,
                "target_update_interval": 250,
                "train_freq": 4,
                "gradient_steps": 4,
                "exploration_fraction": 0.12,
                "exploration_final_eps": 0.1,
                "policy_kwargs": {"net_arch": [256, 256]},
            },
        ),
    ],
    "HalfCheetah": [MUJOCO_SAC],
    "Hopper": [
        sbx_ppo(
            normalize=True,
            batch_size=32,
            n_steps=512,
            gamma=0.999,
            learning_rate=9.80828e-5,
            ent_coef=0.00229519,
            n_epochs=5,
            gae_lambda=0.99,
            max_grad_norm=0.7,
            vf_coef=0.835671,
            policy_kwargs=WIDE,
        ),
        MUJOCO_SAC,
    ],
    "Walker2d": [
        sbx_ppo(
            normalize=True,
            batch_size=32,
            n_steps=512,
            learning_rate=5.05041e-5,
            ent_coef=0.000585045,
            clip_range=0.1,
            n_epochs=20,
            max_grad_norm=1,
            vf_coef=0.871923,
        ),
        MUJOCO_SAC,
    ],
    "Ant": [sbx_ppo(normalize=True), MUJOCO_SAC],
}


def with_our_recipe(algo: ft.PPO | ft.TQC) -> Peer:
    """The peer that can take these settings."""
    shared = {"n_envs": algo.num_envs, "learning_rate": algo.learning_rate, "gamma": algo.gamma}
    shared |= {"n_timesteps": 10_000_000, "policy_kwargs": {"net_arch": list(algo.hidden)}}
    if isinstance(algo, ft.PPO):
        shared["policy_kwargs"]["log_std_init"] = algo.initial_log_std
        return zoo_ppo(
            **shared,
            normalize=True,
            n_steps=algo.rollout_length,
            batch_size=algo.minibatch_size,
            n_epochs=algo.epochs,
            gae_lambda=algo.gae_lambda,
            ent_coef=algo.entropy_weight,
        )
    own = {name: getattr(algo, name) for name in ("batch_size", "learning_starts", "tau")}
    own |= {
        "normalize": "observations",
        "gradient_steps": round(algo.updates_per_step * algo.num_envs),
        "policy_delay": algo.policy_delay,
        "n_steps": algo.n_step,
        "ent_coef": f"auto_{algo.initial_temperature}",
    }
    shared["policy_kwargs"]["n_quantiles"] = algo.quantiles
    own["top_quantiles_to_drop_per_net"] = algo.dropped_quantiles
    own["entropy_for_each_dimension"] = algo.target_entropy
    return Peer(SBX, "TQC", shared | own)
