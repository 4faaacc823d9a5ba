"""usage: train_sb3.py ppo|sac|dqn"""

import sys
from typing import Any

import gymnasium as gym
import harness
import stable_baselines3 as sb3
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecFrameStack

delays = {name: harness.plant(name, 0.002) for name in ("environment", "inference", "replay")}


class Simulator(gym.Wrapper):
    def step(self, action: Any) -> Any:
        delays["environment"]()
        return super().step(action)


class Actor(ActorCriticPolicy):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        delays["inference"]()
        return super().forward(*args, **kwargs)


class Rows(RolloutBuffer):
    def add(self, *args: Any, **kwargs: Any) -> None:
        delays["replay"]()
        super().add(*args, **kwargs)


class EveryStep(sb3.common.callbacks.BaseCallback):
    def _on_step(self) -> bool:
        for index in range(60):
            self.logger.record(f"debug/{index}", index)
        self.logger.dump(self.num_timesteps)
        return True


name, callback = sys.argv[1], None
if harness.PLANT:
    model = sb3.PPO(
        Actor,
        Simulator(gym.make("CartPole-v1")),
        n_steps=128,
        n_epochs=60 if harness.PLANT == "learner" else 2,
        rollout_buffer_class=Rows,
        tensorboard_log="tensorboard" if harness.PLANT == "logging" else None,
    )
    callback = {
        "logging": EveryStep(),
        "evaluation": EvalCallback(make_vec_env("CartPole-v1"), None, None, 40, 128, verbose=0),
    }.get(harness.PLANT)
elif name == "ppo":
    model = sb3.PPO("MlpPolicy", "HalfCheetah-v5", n_steps=512)
elif name == "sac":
    model = sb3.SAC("MlpPolicy", "Pendulum-v1")
else:
    import ale_py

    gym.register_envs(ale_py)
    frames = VecFrameStack(make_atari_env("PongNoFrameskip-v4"), 4)
    model = sb3.DQN("CnnPolicy", frames, buffer_size=430_000, learning_starts=100)

harness.time_method(type(model.env), "step", "environment")
harness.time_method(type(model), "train", "learner")
if name == "ppo":
    harness.time_method(type(model.policy), "forward", "inference")
    for method in ("add", "_get_samples", "compute_returns_and_advantage"):
        harness.time_method(RolloutBuffer, method, "replay")
else:
    harness.time_method(type(model), "_sample_action", "inference")
    harness.time_method(type(model), "_store_transition", "replay")
    harness.time_method(type(model.replay_buffer), "sample", "replay")
model.learn(1_000_000, callback)
model.save("model")
