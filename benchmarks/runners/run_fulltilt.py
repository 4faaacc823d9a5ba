"""fulltilt through its public interface, with the warm-up of the peers and no evaluation."""

from common import Stopwatch, arguments, report, synthetic_log

import fulltilt as ft

args = arguments()
log = ft.Dataset.from_arrays(**synthetic_log(discrete=args.work == "discrete-cql"))
WORK = {
    "td3bc": lambda: (ft.TD3BC(), log),
    "td3bc-1024": lambda: (ft.TD3BC(batch_size=1024), log),
    "iql": lambda: (ft.IQL(), log),
    "cql": lambda: (ft.CQL(action_samples=10), log),
    "discrete-cql": lambda: (ft.CQL(), log),
    "bc": lambda: (ft.BC(), log),
    **{
        f"rainbow-{name}": lambda name=name: (
            ft.Rainbow.preset(name, learning_starts=100),
            "ALE/Qbert-v5",
        )
        for name in ("canonical", "data-efficient")
    },
    "vtrace-cartpole": lambda: (ft.VTrace(), "CartPole-v1"),
    "vtrace-pong": lambda: (ft.VTrace(hidden=(512,)), "ALE/Pong-v5"),
    "sac-pendulum": lambda: (ft.SAC(learning_starts=100), "Pendulum-v1"),
    "ppo-cartpole": lambda: (ft.PPO(), "CartPole-v1"),
    "ppo-halfcheetah": lambda: (ft.PPO(), "HalfCheetah-v5"),
    "trpo-halfcheetah": lambda: (
        ft.QProp.preset(args.variant.removeprefix("Q-Prop ")) if args.variant else ft.TRPO(),
        "HalfCheetah-v5",
    ),
    "ddpg-halfcheetah": lambda: (
        ft.DDPG(hidden=(100, 100), batch_size=64, learning_starts=100),
        "HalfCheetah-v5",
    ),
}
watch = Stopwatch(args.steps)
ft.train(
    *WORK[args.work](),
    steps=args.steps,
    precision=args.variant if args.variant in ("float32", "bfloat16") else "auto",
    twin=not args.work.startswith("vtrace"),
    # It chooses as many for any run that is long enough to pay for starting them.
    workers=args.threads if args.work == "vtrace-pong" else None,
    eval_every=0,
    log_every=args.steps // 8,
    callback=lambda row: watch.tick(row["steps"]),
    quiet=True,
)
report(watch.rate())
