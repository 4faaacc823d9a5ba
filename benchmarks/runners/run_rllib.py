"""RLlib's IMPALA. `--threads` is its number of runners, and the rate is of steps learned from."""

import ale_py
import gymnasium as gym
import ray
from common import Stopwatch, arguments, report
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack
from ray.tune import register_env

ENVS, LENGTH, UNROLLS = 16, 20, 16


def pong(config: object) -> gym.Env:
    gym.register_envs(ale_py)
    env = gym.make("ALE/Pong-v5", frameskip=1, repeat_action_probability=0.0)
    return wrap_atari_for_new_api_stack(env, dim=84, framestack=4)


NATURE = [[32, 8, 4, "valid"], [64, 4, 2, "valid"], [64, 3, 1, "valid"], [512, 7, 1, "valid"]]
WORK = {
    "vtrace-cartpole": ("CartPole-v1", {"fcnet_hiddens": [64, 64], "fcnet_activation": "relu"}),
    "vtrace-pong": ("pong", {"conv_filters": NATURE, "conv_activation": "relu"}),
}
args = arguments()
ray.init(include_dashboard=False, num_cpus=args.threads + 1)
register_env("pong", pong)
env, model = WORK[args.work]
impala = (
    IMPALAConfig()
    .environment(env)
    .env_runners(
        num_env_runners=args.threads,
        num_envs_per_env_runner=ENVS // args.threads,
        rollout_fragment_length=LENGTH,
    )
    .learners(num_learners=0)
    .training(train_batch_size_per_learner=LENGTH * UNROLLS, num_epochs=1)
    .rl_module(model_config=DefaultModelConfig(vf_share_layers=True, **model))
    .reporting(min_time_s_per_iteration=2)
    .build_algo()
)
watch, learned = Stopwatch(args.steps), 0
while learned < args.steps or len(watch.ticks) < 2:
    totals = impala.train().get("learners", {}).get("__all_modules__", {})
    learned = totals.get("num_env_steps_trained_lifetime", learned)
    watch.tick(learned)
impala.stop()
report(watch.rate())
