"""Optuna picks the settings, and the callback prunes runs that fall behind. pip install optuna"""

import optuna

import fulltilt as ft


def objective(trial: optuna.Trial) -> float:
    algo = ft.PPO(learning_rate=trial.suggest_float("learning_rate", 1e-5, 1e-2, log=True))

    def falls_behind(row: dict[str, float]) -> bool:
        if "eval_return" not in row:
            return False
        trial.report(row["eval_return"], int(row["steps"]))
        return trial.should_prune()

    run = ft.train(
        algo, "CartPole-v1", steps=20_000, eval_every=5_000, callback=falls_behind, quiet=True
    )
    if run.summary["status"] == "stopped by the callback":
        raise optuna.TrialPruned
    # Other episodes than those that it was pruned by.
    return ft.evaluate(run, seed=1).mean


study = optuna.create_study(
    direction="maximize",
    sampler=optuna.samplers.TPESampler(seed=0),
    pruner=optuna.pruners.MedianPruner(n_startup_trials=1),
)
study.optimize(objective, n_trials=3)
print(f"{study.best_params} earns {study.best_value:.0f}")
