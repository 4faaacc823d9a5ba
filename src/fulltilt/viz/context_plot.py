"""A scatter plot of the context latents that a dynamics model has learned."""

import contextlib
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure, SubFigure

from fulltilt.deploy.policy import Policy
from fulltilt.envs.environment import Environment
from fulltilt.envs.episodes import EVALUATION, episode_seed
from fulltilt.evaluation import model_error
from fulltilt.evaluation.playing import play, require_fit
from fulltilt.runs.run import environment_for, load, recorded_id

_TRAINING_EPISODES, _TEST_EPISODES, _MOST_STEPS = 100, 10, 200


class Contexts(NamedTuple):
    """A row for each episode: its mean context, its parameters, and whether it is of a test set."""

    values: np.ndarray
    parameters: dict[str, np.ndarray]
    tested: np.ndarray


def of_run(path: Path, env: str | None) -> Contexts | None:
    """The run's contexts, or None if it has none or its environment names no parameters."""
    run = load(path)
    if not (env := env or recorded_id(run._config.source)):
        return None
    with contextlib.closing(environment_for(run, env)) as environment:
        require_fit(run.policy.task, environment)
        return contexts_of(run.policy, environment)


def contexts_of(policy: Policy, env: Environment) -> Contexts | None:
    """Contexts from random play, which needs no planning and treats all dynamics alike."""
    env.evaluation_info = policy.spec.info
    batches, spec, random = env.open_for_episodes(1), env.actions, np.random.default_rng(0)
    sets = [0] * _TRAINING_EPISODES + [*range(1, env.adapter.num_test_sets + 1)] * _TEST_EPISODES
    episodes, parameters = [], []

    def choose(*_: object) -> np.ndarray:
        return spec.to_env(random.uniform(-1, 1, (1, spec.size)))

    for number, test_set in enumerate(sets):
        with env.adapter.on_test_set(test_set):
            steps = play(env, batches, choose, [episode_seed(0, EVALUATION, number)])
            first_steps = list(itertools.islice(steps, _MOST_STEPS))
            episodes += model_error.trajectories_of(policy.spec, first_steps)
        parameters.append(dict(env.adapter.find_attribute("parameters") or {}))
    found = [x.context for x in model_error.predictions(policy, episodes)]
    if found[0] is None or not parameters[0]:
        return None
    named = {name: np.array([row[name] for row in parameters]) for name in parameters[0]}
    return Contexts(np.array([x.mean(0) for x in found]), named, np.array(sets) > 0)


def draw(figure: Figure | SubFigure, contexts: Contexts) -> None:
    """Draws the contexts on the first two principal components of the training set's."""
    trained = contexts.values[~contexts.tested]
    directions = np.linalg.svd(trained - trained.mean(0), full_matrices=False)[2][:2]
    points = (contexts.values - trained.mean(0)) @ directions.T
    points = np.pad(points, ((0, 0), (0, 2 - points.shape[1])))
    panels = figure.subplots(1, len(contexts.parameters), sharey=True, squeeze=False)[0]
    for axes, (name, values) in zip(panels, contexts.parameters.items(), strict=True):
        for rows, marker in ((~contexts.tested, "o"), (contexts.tested, "^")):
            scale = {"vmin": values.min(), "vmax": values.max(), "cmap": "turbo"}
            dots = axes.scatter(*points[rows].T, c=values[rows], marker=marker, s=18, **scale)
        figure.colorbar(dots, ax=axes).set_label(name.replace("_", " "), parse_math=False)
        axes.set(xlabel="first principal axis")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="second principal axis")
    tests = " (triangles: test sets)" if contexts.tested.any() else ""
    figure.suptitle(f"Each episode's mean context{tests}", fontsize=11)
