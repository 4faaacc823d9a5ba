"""sb3-contrib's MaskablePPO on the inventory example. It prints its learning curve as JSON.

The policy is only copied while the clock runs. Each copy is scored once training is over.
"""

import argparse
import copy
import json
import time

import numpy as np
import torch
from inventory import Inventory
from inventory_episodes import EPISODES, play
from sb3_contrib import MaskablePPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

COPIES = 20

parser = argparse.ArgumentParser()
parser.add_argument("settings", type=json.loads)
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--seed", type=int, required=True)
parser.add_argument("--started", type=float, required=True, help="When the process was started.")
args = parser.parse_args()
# Networks this small are quickest on one thread.
torch.set_num_threads(1)


class KeepCopies(BaseCallback):
    """Copies the policy after an update, at evenly spaced steps."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: list[tuple[float, dict]] = []

    def _on_rollout_start(self) -> None:
        if self.num_timesteps >= (len(self.copies) + 1) * args.steps / COPIES:
            self._on_training_end()

    def _on_training_end(self) -> None:
        weights = copy.deepcopy(self.model.policy.state_dict())
        self.copies.append((time.time() - args.started, weights))

    def _on_step(self) -> bool:
        return True


settings = dict(args.settings)
env = make_vec_env(Inventory, settings.pop("n_envs", 1), seed=args.seed)
if settings.pop("norm_reward", False):
    env = VecNormalize(env, norm_obs=False, gamma=settings["gamma"])
if settings.pop("anneal", False):
    first_rate = settings["learning_rate"]
    settings["learning_rate"] = lambda remaining: first_rate * max(remaining, 0)
model = MaskablePPO("MultiInputPolicy", env, seed=args.seed, device="cpu", **settings)
model.learn(args.steps, callback=(kept := KeepCopies()))


def act(observation: dict[str, np.ndarray], mask: np.ndarray) -> np.ndarray:
    return model.predict(observation, action_masks=mask, deterministic=True)[0]


curve = []
for seconds, weights in kept.copies:
    model.policy.load_state_dict(weights)
    curve.append([seconds, *play(act, EPISODES)])
print(json.dumps(curve))
