"""Stable-Baselines3 or SBX in the race. Each is imported only if it is the one that runs."""

import importlib

import numpy as np
import torch
from racing import Referee, instructions
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

race = instructions()
torch.set_num_threads(race.threads)
settings = dict(race.settings)
steps, scaled = settings.pop("n_timesteps"), settings.pop("normalize", "")
env = make_vec_env(race.env, settings.pop("n_envs", 1), seed=race.seed)
if scaled:
    gamma = settings.get("gamma", 0.99)
    env = VecNormalize(env, norm_reward=scaled != "observations", gamma=gamma)
if entropy := settings.pop("entropy_for_each_dimension", None):
    settings["target_entropy"] = entropy * env.action_space.shape[0]
for name in settings.pop("falling", ()):
    settings[name] = lambda remaining, start=settings[name]: remaining * start
if settings.get("policy_kwargs", {}).get("activation_fn") == "relu":
    relu = importlib.import_module("flax.linen").relu if race.library == "SBX" else torch.nn.ReLU
    settings["policy_kwargs"]["activation_fn"] = relu
library = importlib.import_module("sbx" if race.library == "SBX" else "stable_baselines3")
model = getattr(library, race.algorithm)("MlpPolicy", env, seed=race.seed, **settings)
referee = Referee(race, first_look=settings.get("learning_starts", 0) + 500)


def act(observations: np.ndarray) -> np.ndarray:
    observations = env.normalize_obs(observations) if scaled else observations
    return model.predict(observations, deterministic=True)[0]


class Look(BaseCallback):
    def _on_rollout_start(self) -> None:
        referee.look(self.num_timesteps, act)

    def _on_step(self) -> bool:
        return True


model.learn(steps, callback=Look())
race.limit = 0
referee.look(model.num_timesteps, act)
