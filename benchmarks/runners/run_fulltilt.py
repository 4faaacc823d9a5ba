"""fulltilt through its public interface, with the warm-up of the peers and no evaluation."""

from typing import Any

from common import Stopwatch, arguments, report, synthetic_log

import fulltilt as ft


def workload(work: str, variant: str = "") -> dict[str, Any]:
    """As keywords of `ft.train`."""
    log = ft.Dataset.from_arrays(**synthetic_log(discrete=work == "discrete-cql"))
    trust_region = ft.QProp.preset(variant.split()[1]) if "Q-Prop" in variant else ft.TRPO()
    algo, source = {
        "td3bc": (ft.TD3BC(), log),
        "td3bc-1024": (ft.TD3BC(batch_size=1024), log),
        "iql": (ft.IQL(), log),
        "cql": (ft.CQL(action_samples=10), log),
        "discrete-cql": (ft.CQL(n_step=1, action_gap=0, huber=True), log),
        "bc": (ft.BC(), log),
        **{
            f"rainbow-{name}": (ft.Rainbow.preset(name, learning_starts=100), "ALE/Qbert-v5")
            for name in ("canonical", "data-efficient")
        },
        "vtrace-cartpole": (ft.VTrace(), "CartPole-v1"),
        "vtrace-pong": (ft.VTrace(hidden=(512,)), "ALE/Pong-v5"),
        "sac-pendulum": (ft.SAC(learning_starts=100), "Pendulum-v1"),
        "ppo-cartpole": (ft.PPO(), "CartPole-v1"),
        "ppo-halfcheetah": (ft.PPO(), "HalfCheetah-v5"),
        "trpo-halfcheetah": (trust_region, "HalfCheetah-v5"),
        "ddpg-halfcheetah": (
            ft.DDPG(hidden=(100, 100), batch_size=64, learning_starts=100),
            "HalfCheetah-v5",
        ),
    }[work]
    return {
        "algo": algo,
        "source": source,
        "precision": variant if variant in ("float32", "bfloat16") else "auto",
        "twin": not work.startswith("vtrace"),
        "eval_every": 0,
        "quiet": True,
    }


if __name__ == "__main__":
    args = arguments()
    watch = Stopwatch(args.steps)
    ft.train(
        **workload(args.work, args.variant),
        steps=args.steps,
        # It chooses as many for any run that is long enough to pay for starting them.
        workers=args.threads if args.work == "vtrace-pong" else None,
        log_every=args.steps // 8,
        callback=lambda row: watch.tick(row["steps"]),
    )
    report(watch.rate())
