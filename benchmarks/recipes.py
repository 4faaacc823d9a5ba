"""Tries settings on several tasks, to find the recipes behind `auto` and `--preset fast`.

    python benchmarks/recipes.py "ppo --num-envs 16" "dqn --n-step 3" --tasks CartPole Acrobot

Each run has one core, and ends at its task's mark or after `--seconds`. Compiling is left out of
its time. Every trial is kept in results/recipes.jsonl, and none is repeated.
"""

import argparse
import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from race_tasks import TASKS
from training import recorded


def trial(recipe: str, name: str, seed: int, seconds: float) -> dict:
    def measure() -> dict:
        import fulltilt as ft
        from fulltilt.cli import run_flags

        task, (algorithm, *flags) = TASKS[name], recipe.split()
        words = [algorithm, *task.source(), *flags]
        given = run_flags.parse(run_flags.parser_for("train", words), words)
        limits = {"stop_at_return": task.mark, "max_seconds": seconds}
        summary = ft.train(**given, **limits, seed=seed, quiet=True).summary
        return {
            "reached": summary["best_return"] >= task.mark,
            "seconds": round(summary["wall_seconds"] - summary["phase_seconds"]["compile"], 1),
            "steps": summary["steps"],
            "best": round(summary["best_return"], 2),
        }

    return recorded("recipes", f"{name}: {recipe}", seed, measure)


def described(found: dict) -> str:
    best = "" if found["reached"] else f"MISSED with {found['best']:g} after "
    return f"{best}{found['seconds']} s ({found['steps']:,})"


def take_a_core(cores: multiprocessing.Queue) -> None:
    os.sched_setaffinity(0, {cores.get()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, required=True)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=30)
    asked = parser.parse_args()

    # A process loads NumPy before it takes its core, and two threads on one core would only wait.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    context, available = multiprocessing.get_context("spawn"), os.sched_getaffinity(0)
    cores = context.Queue()
    for core in available:
        cores.put(core)
    # The race uses seeds from 0, so that it is never run on one that chose the recipe.
    seeds = range(100, 100 + asked.seeds)
    with ProcessPoolExecutor(len(available), context, take_a_core, (cores,)) as pool:
        trials = {
            (recipe, name): [pool.submit(trial, recipe, name, x, asked.seconds) for x in seeds]
            for recipe, name in itertools.product(asked.recipes, asked.tasks)
        }
        for recipe in asked.recipes:
            print(recipe)
            for name in asked.tasks:
                results = (described(future.result()) for future in trials[recipe, name])
                print(f"    {name}: {'; '.join(results)}", flush=True)


if __name__ == "__main__":
    main()
