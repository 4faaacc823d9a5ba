"""The tasks of the race and of the search for recipes, and the return that solves each."""

from typing import NamedTuple

from training import DATA


class Task(NamedTuple):
    env: str
    mark: float
    # A file in FULLTILT_DATA, if the task is to learn from a log.
    log: str = ""

    def source(self) -> list[str]:
        return [str(DATA / self.log), "--env", self.env] if self.log else [self.env]


# The recipes were chosen on these.
SEARCHED = {
    "CartPole": Task("CartPole-v1", 475),
    "Acrobot": Task("Acrobot-v1", -100),
    "LunarLander": Task("LunarLander-v3", 200),
    "Taxi": Task("Taxi-v4", 7),
    "FrozenLake": Task("FrozenLake-v1", 0.65),
    "Pendulum": Task("Pendulum-v1", -200),
    "HalfCheetah": Task("HalfCheetah-v5", 4000),
    "Hopper": Task("Hopper-v5", 2000),
    "Ant": Task("Ant-v5", 2000),
    "Pendulum log": Task("Pendulum-v1", -200, "d3rlpy_pendulum.h5"),
    "CartPole log": Task("CartPole-v1", 195, "d3rlpy_cartpole.h5"),
}
# These were left out, to check them.
HELD_OUT = {
    "Walker2d": Task("Walker2d-v5", 2000),
    "MountainCar": Task("MountainCar-v0", -110),
    "InvertedDoublePendulum": Task("InvertedDoublePendulum-v5", 9100),
    "LunarLanderContinuous": Task("LunarLanderContinuous-v3", 200),
}
TASKS = SEARCHED | HELD_OUT
