"""The stopwatch, for Stable-Baselines3 and the libraries that share its interface."""

from common import Stopwatch
from stable_baselines3.common.callbacks import BaseCallback


class Tick(BaseCallback):
    """Reads the clock where a rollout starts, so that each interval holds its updates."""

    def __init__(self, watch: Stopwatch) -> None:
        super().__init__()
        self.watch = watch

    def _on_rollout_start(self) -> None:
        self.watch.tick(self.num_timesteps)

    def _on_step(self) -> bool:
        return True
