"""Sample Factory's asynchronous learner, with V-trace. `--threads` is its number of workers."""

import ale_py.env
import gymnasium as gym
from common import Stopwatch, arguments, report
from sample_factory.algo.learning.learner import LearnerState
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.envs.env_wrappers import MaxAndSkipEnv, NumpyObsWrapper
from sample_factory.train import make_runner

ENVS, LENGTH, UNROLLS = 16, 20, 16
FLAGS = {
    "vtrace-cartpole": "--encoder_mlp_layers 64 64",
    "vtrace-pong": "--encoder_conv_architecture convnet_atari --encoder_conv_mlp_layers 512 "
    "--obs_scale 255",
}


def make(name: str, *_: object, **__: object) -> gym.Env:
    if name == "vtrace-cartpole":
        return gym.make("CartPole-v1")
    env = ale_py.env.AtariEnv(
        "pong", obs_type="grayscale", frameskip=1, repeat_action_probability=0
    )
    env = gym.wrappers.ResizeObservation(MaxAndSkipEnv(env, 4), (84, 84))
    return NumpyObsWrapper(gym.wrappers.FrameStack(env, 4))


# With V-trace, its summaries read a field that is never set, and the learner stops.
LearnerState._record_summaries = lambda self, values: None


class Tick(AlgoObserver):
    def on_training_step(self, runner: object, training_iteration_since_resume: int) -> None:
        watch.tick(training_iteration_since_resume * LENGTH * UNROLLS)


if __name__ == "__main__":
    args = arguments()
    watch = Stopwatch(args.steps)
    register_env(args.work, make)
    flags = (
        f"--env {args.work} {FLAGS[args.work]} --device cpu --use_rnn False --nonlinearity relu "
        f"--num_workers {args.threads} --num_envs_per_worker {ENVS // args.threads} "
        f"--rollout {LENGTH} --recurrence {LENGTH} --batch_size {LENGTH * UNROLLS} "
        "--with_vtrace True --normalize_returns False --normalize_input False "
        "--decorrelate_experience_max_seconds 0 --decorrelate_envs_on_one_worker False "
        f"--set_workers_cpu_affinity False --train_for_env_steps {args.steps}"
    ).split()
    runner = make_runner(parse_full_cfg(parse_sf_args(flags)[0], flags))[1]
    runner.register_observer(Tick())
    runner.init()
    runner.run()
    report(watch.rate())
