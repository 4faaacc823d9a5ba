"""A film of a policy's play, made with no display."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from PIL import Image

from fulltilt.core.errors import InputError
from fulltilt.core.settings import Setting, from_keywords, validate
from fulltilt.core.spaces import Parts
from fulltilt.envs import episodes as host
from fulltilt.envs import rendering
from fulltilt.envs.adapters import atari
from fulltilt.envs.environment import Environment
from fulltilt.evaluation.playing import Step, play, require_fit
from fulltilt.runs.options import SEED
from fulltilt.runs.run import Run, as_run, source_for
from fulltilt.system import files

FORMATS = ("gif", "webp")
_LONGEST_SIDE, _ATARI_STEPS_PER_SECOND = 480, 15
# Viewers slow a GIF down if its frames are shorter than this many milliseconds.
_SHORTEST_FRAME = 20
# Of 255. A grid of the integers 0 and 1 looks as black as an empty frame.
_DARKEST_SEEN = 8


@dataclass(frozen=True, kw_only=True)
class Watching:
    seed: Annotated[int, SEED] = 0
    max_steps: Annotated[int, Setting("Stop filming after this many steps.", 1, 5_000)] = 1_000

    def __post_init__(self) -> None:
        validate(self)


def watch(
    run: Run | str | os.PathLike[str],
    env: Any = None,
    *,
    out: str | os.PathLike[str],
    **settings: Any,
) -> float:
    """Film one episode as a GIF or an animated WebP, and return what it earned in the film.

    An environment of your own must have `render_mode="rgb_array"`.
    """
    how, out, run = from_keywords(Watching, settings), Path(out).expanduser(), as_run(run, env)
    kind = out.suffix.lower().lstrip(".")
    if kind not in FORMATS:
        raise InputError(f"Cannot write {out}. End its name with .{' or .'.join(FORMATS)}.")
    seed, actor, earned = host.episode_seed(how.seed, host.EVALUATION, 0), run.actor(), 0.0
    task, pictures = run.policy.task, list[Image.Image]()

    def choose(observation: Parts, reward: np.ndarray, playing: np.ndarray) -> np.ndarray:
        if not pictures:
            pictures.append(_small(camera(None)))
        return task.actions.to_env(actor._next(observation, reward, only=playing))

    with _filmed(run, source_for(run, env), seed) as (source, camera, rate):
        source.require_idle()
        require_fit(task, source)
        every = max(1, round(_SHORTEST_FRAME * rate / 1000))
        steps = play(source, [source.simulators(1)], choose, [seed], task.observations)
        for number, step in enumerate(itertools.islice(steps, how.max_steps), 1):
            earned, picture = earned + float(step.outcome.reward[0]), camera(step)
            if number % every == 0 or step.outcome.any_ended or number == how.max_steps:
                pictures.append(_small(picture))
    if not any(np.asarray(x.convert("RGB")).max() > _DARKEST_SEEN for x in pictures):
        raise InputError(
            f"Every frame that {source.name} drew is black, so no film was written. Check that its "
            "render() gives values up to 255, or floats up to 1. If it needs a display, run under "
            "xvfb-run."
        )
    with files.replacing(out) as temporary:
        duration = max(_SHORTEST_FRAME, round(100 * every / rate) * 10)
        pictures[0].save(
            temporary, kind, save_all=True, append_images=pictures[1:], duration=duration, loop=0
        )
    return earned


@contextlib.contextmanager
def _filmed(
    run: Run, env: Any, seed: int
) -> Iterator[tuple[Environment, Callable[[Step | None], Any], float]]:
    """The environment, its picture after a step (None: the reset), and its steps per second."""
    if isinstance(env, str) and atari.names_a_game(env):
        source = Environment(env, run._config.options.atari)
        assert source.game
        # The vector environment has no renderer, so a second one plays the same game in colour.
        screen = {"grayscale": False, "img_height": 210, "img_width": 160, "stack_num": 1}
        double = atari.Emulators(source.game, 1, **screen)

        def screen_after(step: Step | None) -> np.ndarray:
            frames = double.step(step.action).observation if step else double.reset({0: seed})
            return frames[0][0, 0]

        yield source, screen_after, _ATARI_STEPS_PER_SECOND
        return
    with rendering.opened(env) as opened:
        camera = rendering.Camera(opened)
        rate = float(opened.metadata.get("render_fps") or 30)
        yield Environment(opened), lambda _: camera.frame(), rate


def _small(picture: np.ndarray) -> Image.Image:
    """A byte a pixel, since every frame is held until the film is written."""
    image = Image.fromarray(picture)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return image.quantize(method=Image.Quantize.FASTOCTREE)
