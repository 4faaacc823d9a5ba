"""Rejax, whose whole run is one compiled call. Its evaluation is switched off."""

import time

import jax
import rejax
from common import arguments, report

args = arguments()
shared = {"total_timesteps": args.steps, "eval_freq": args.steps, "skip_initial_evaluation": True}
if args.work == "sac-pendulum":
    algo = rejax.SAC.create(
        env="Pendulum-v1",
        hidden_layer_sizes=(256, 256),
        agent_kwargs={"activation": "relu"},
        batch_size=256,
        buffer_size=args.steps,
        fill_buffer=100,
        **shared,
    )
else:
    algo = rejax.PPO.create(
        env="CartPole-v1",
        agent_kwargs={"hidden_layer_sizes": (64, 64), "activation": "tanh"},
        num_envs=1,
        num_steps=2048,
        num_minibatches=32,
        num_epochs=10,
        max_grad_norm=0.5,
        **shared,
    )
algo = algo.replace(eval_callback=lambda *_: ())
key = jax.random.PRNGKey(0)
train = jax.jit(algo.train).lower(key).compile()
start = time.perf_counter()
jax.block_until_ready(train(key))
# The steps that fill the buffer have no update, and take next to no time.
report((args.steps - getattr(algo, "fill_buffer", 0)) / (time.perf_counter() - start))
