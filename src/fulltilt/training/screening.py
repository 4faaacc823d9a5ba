"""Looking between evaluations for a policy that may have reached `stop_at_return`."""

import math

import numpy as np

from fulltilt.deploy.policy import Policy
from fulltilt.engine.schedule import UpdateSchedule
from fulltilt.evaluation.evaluator import Evaluation, Evaluator

# A run overshoots its goal by about half of this fraction of its steps.
_GROWTH = 0.1
# Rough costs, in steps of a screening episode: of one update, and of one step of training.
_UPDATE_COST, _STEP_COST = 1.0, 0.1
# Training must cost this many times the episodes that screen it.
_TRAINING_PER_EPISODE = 3
# Looking often gives luck many chances, so a mean must pass the goal by this many standard errors.
_MARGIN = 2
# An evaluation with fewer episodes than this can miss rare failures, so fresh ones are added.
_ENOUGH_EPISODES = 20


class Screening:
    """Plays one episode now and then. Only if that reaches the goal is a whole evaluation due.

    It is paced by counts and never by the clock, so one seed always stops at the same step.

    Args:
        evaluator: Plays the episodes.
        goal: The return to reach.
        schedule: The run's.
        iteration: Where the run is now.
    """

    def __init__(
        self, evaluator: Evaluator, goal: float, schedule: UpdateSchedule, iteration: int
    ) -> None:
        self._evaluator, self._goal = evaluator, goal
        stage = schedule.busiest
        updates = float(schedule.rate(stage)) * stage.gradient_steps
        self._iteration_cost = _UPDATE_COST * updates + _STEP_COST * schedule.steps_per_iteration
        # The iteration after which the next episode is due. The first follows the first update.
        self.due = max(iteration, schedule.first_replay_iteration) + 1

    def passing_evaluation(self, policy: Policy, iteration: int) -> Evaluation | None:
        """An evaluation of the policy, if that shows it to have reached the goal."""
        # Each episode has a new seed, so that no unlucky start holds the run back for long.
        total_reward, steps = self._evaluator.one_episode(policy, iteration)
        if not total_reward >= self._goal:
            self._postpone(iteration, steps)
            return None
        result = self._evaluator(policy)
        returns, steps = result.returns, steps + max(result.lengths)
        if result.mean >= self._goal and len(returns) < _ENOUGH_EPISODES:
            fresh = self._evaluator.fresh_returns(policy, 2 * len(returns), iteration + 1)
            returns, steps = returns + fresh, steps + 2 * max(result.lengths)
        self._postpone(iteration, steps)
        return result if _lower_bound(returns) >= self._goal else None

    def _postpone(self, iteration: int, steps_played: int) -> None:
        """Sets when the next episode is due. The more that was played, the later that is."""
        to_repay = _TRAINING_PER_EPISODE * steps_played / self._iteration_cost
        self.due = iteration + math.ceil(max(_GROWTH * iteration, to_repay))


def _lower_bound(returns: list[float]) -> float:
    return float(np.mean(returns) - _MARGIN * np.std(returns) / math.sqrt(len(returns)))
