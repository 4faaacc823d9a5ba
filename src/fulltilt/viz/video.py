"""A video of a policy's play, made with no display."""

import contextlib
import itertools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from PIL import Image

from fulltilt.core.errors import InputError
from fulltilt.core.settings import Setting, from_keywords, validate
from fulltilt.core.spaces import Parts
from fulltilt.core.step_spec import Info
from fulltilt.envs import rendering
from fulltilt.envs.adapters.selection import EnvLike
from fulltilt.envs.environment import Environment
from fulltilt.envs.episodes import EVALUATION, episode_seed
from fulltilt.evaluation.playing import play, require_fit
from fulltilt.runs.options import SEED
from fulltilt.runs.run import Run, as_run, environment_for
from fulltilt.system import files

FORMATS = ("gif", "webp")
_LONGEST_SIDE = 480
# Viewers slow a GIF down if its frames are shorter than this.
_SHORTEST_FRAME_MS = 20
# Of 255. A grid of the integers 0 and 1 looks as black as an empty frame.
_DARKEST_VISIBLE = 8


@dataclass(frozen=True, kw_only=True)
class WatchOptions:
    """The keywords of `watch`, and the flags of its command."""

    seed: Annotated[int, SEED] = 0
    max_steps: Annotated[int, Setting("Stop recording after this many steps.", 1, 5_000)] = 1_000

    def __post_init__(self) -> None:
        validate(self)


class _Video(NamedTuple):
    frames: list[Image.Image]
    frame_ms: int
    total_reward: float


def watch(
    run: Run | str | os.PathLike[str],
    env: EnvLike | None = None,
    *,
    out: str | os.PathLike[str],
    **settings: object,
) -> float:
    """Records one episode as a GIF or an animated WebP, and returns the sum of its rewards.

    Args:
        run: A run, or its folder.
        env: Where to play. The default is the environment that the run was evaluated or trained in.
            One of your own needs `render_mode="rgb_array"`, or an adapter's `render` method.
        out: The file to write, whose name ends with .gif or .webp.
        seed: Decides the episode.
        max_steps: Stops the recording. The default is 1,000.

    Example:
        >>> ft.watch("runs/sac", out="pendulum.gif")
    """
    options, out = from_keywords(WatchOptions, settings), Path(out).expanduser()
    run, kind = as_run(run, env), out.suffix.lower().lstrip(".")
    if kind not in FORMATS:
        raise InputError(f"Cannot write {out}. End its name with .{' or .'.join(FORMATS)}.")
    with (
        rendering.offscreen(),
        contextlib.closing(environment_for(run, env, render=True)) as environment,
    ):
        video = _record(run, environment, options)
    if not any(np.asarray(x.convert("RGB")).max() > _DARKEST_VISIBLE for x in video.frames):
        raise InputError(
            f"Every frame that {environment.name} drew is black, so no video was written. Check "
            "that its render() gives values up to 255, or floats up to 1. If it needs a display, "
            "run under xvfb-run."
        )
    first, *rest = video.frames
    with files.replacing(out) as temporary:
        first.save(
            temporary, kind, save_all=True, append_images=rest, duration=video.frame_ms, loop=0
        )
    return video.total_reward


def _record(run: Run, env: Environment, options: WatchOptions) -> _Video:
    actor, task, fps = run.actor(), run.policy.task, env.adapter.render_fps
    env.require_idle()
    batches = env.open_for_episodes(1)
    camera = rendering.Camera(env.adapter.renderer(batches[0]))
    require_fit(task, env)
    frames, total_reward = list[Image.Image](), 0.0

    def choose(
        observation: Parts, reward: np.ndarray, info: Info, playing: np.ndarray
    ) -> np.ndarray:
        if not frames:
            frames.append(_small(camera.frame()))
        return task.actions.to_env(actor._next(observation, reward, info, only=playing))

    steps_per_frame = max(1, round(_SHORTEST_FRAME_MS * fps / 1000))
    seed = episode_seed(options.seed, EVALUATION, 0)
    steps = play(env, batches, choose, [seed], task.observations)
    for number, step in enumerate(itertools.islice(steps, options.max_steps), 1):
        total_reward, frame = total_reward + float(step.reward[0]), camera.frame()
        is_last = step.terminated[0] or step.truncated[0] or number == options.max_steps
        if number % steps_per_frame == 0 or is_last:
            frames.append(_small(frame))
    # A GIF counts time in hundredths of a second.
    frame_ms = max(_SHORTEST_FRAME_MS, round(100 * steps_per_frame / fps) * 10)
    return _Video(frames, frame_ms, total_reward)


def _small(frame: np.ndarray) -> Image.Image:
    """The frame at a byte a pixel, since every frame is held until the video is written."""
    image = Image.fromarray(frame)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return image.quantize(method=Image.Quantize.FASTOCTREE)
