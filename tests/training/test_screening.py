from types import SimpleNamespace

import pytest
from toys import Bandit, box, make_loop, small, train

import fulltilt as ft
from fulltilt.evaluation.evaluator import Evaluation
from fulltilt.training.screening import Screening

LEARNER = ft.DDPG(hidden=(16,), batch_size=16, learning_starts=50, learning_rate=3e-3)


def bandit():
    return Bandit(box(1, -1, 1), lambda _, action: float(action[0]))


def test_a_run_stops_long_before_its_first_scheduled_evaluation():
    first, second = (
        ft.train(LEARNER, bandit, stop_at_return=0.9, quiet=True).summary for _ in "ab"
    )
    assert first["status"] == "reached the return"
    assert first["best_return"] >= 0.9
    assert first["steps"] == second["steps"] < 1000


def test_a_given_interval_is_the_only_one():
    run = train(LEARNER, bandit, 100_000, stop_at_return=0.9, eval_every=1500)
    assert run.summary["steps"] == 1500


class Scripted(SimpleNamespace):
    def one_episode(self, policy, number):
        return self.first, 10

    def __call__(self, policy):
        return Evaluation(self.mean, 0.0, [self.mean] * 3, [10] * 3, 0)

    def fresh_returns(self, policy, count, number):
        return [self.fresh] * count


# Three returns of 20 and six of f have a mean of (20 + 2f) / 3, and a standard error of
# (20 - f) * sqrt(2) / 9. Less two of those, that is 10 at f = 9.81.
@pytest.mark.parametrize(
    ("first", "mean", "fresh", "passes"),
    [(9, 20, 20, False), (10, 9, 50, False), (10, 20, 9.7, False), (10, 20, 9.9, True)],
)
def test_with_fresh_episodes_the_mean_must_pass_by_two_standard_errors(first, mean, fresh, passes):
    schedule = make_loop(small("ddpg"), bandit, begun=False).program.schedule
    screening = Screening(Scripted(first=first, mean=mean, fresh=fresh), 10, schedule, 0)
    assert (screening.passing_evaluation(None, 1000) is not None) == passes
    assert 1100 <= screening.due <= 1120
