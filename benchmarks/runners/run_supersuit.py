"""Stable-Baselines3's PPO on simple_spread, through SuperSuit. It prints its steps a second."""

import json
import sys
import time

import supersuit
import torch
from mpe2 import simple_spread_v4
from stable_baselines3 import PPO

if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    # For networks this small, one thread is the quickest.
    torch.set_num_threads(1)
    env = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env())
    env = supersuit.concat_vec_envs_v1(
        env, given["num_envs"] // 3, num_cpus=given["processes"], base_class="stable_baselines3"
    )
    torch.manual_seed(given["seed"])
    model = PPO(
        "MlpPolicy", env, n_steps=given["rollout_length"], batch_size=given["minibatch_size"]
    )
    rollout = given["num_envs"] * given["rollout_length"]
    model.learn(rollout)
    started = time.perf_counter()
    model.learn(8 * rollout, reset_num_timesteps=False)
    print(8 * rollout / (time.perf_counter() - started))
    env.close()
