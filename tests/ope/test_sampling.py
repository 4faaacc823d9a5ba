import numpy as np
import pytest

from fulltilt.ope.importance_sampling import ImportanceSampling, ValuePredictions
from fulltilt.ope.verdict import interval

# Three episodes. Each step is (ratio, reward, Q, V).
STEPS = [(2, 1, 1.5, 1), (0.5, 2, 2, 1), (0.5, 0, 1, 1), (2, 4, 3, 2), (1.5, 3, 2, 1)]
RATIOS, REWARDS, Q, V = np.array(STEPS).T
ENDED, ZERO = np.array([0, 1, 0, 1, 1], bool), np.zeros(5)


def test_a_case_worked_by_hand():
    weighted = ImportanceSampling(np.log(RATIOS), REWARDS, ENDED, 0.5)
    assert weighted.per_decision(0).value == pytest.approx((3 + 2 + 4.5) / 3)
    assert weighted.self_normalised(0).value == pytest.approx(6.5 / 4 + 0.5 * 6 / 3.5)
    assert weighted.doubly_robust(ValuePredictions(Q, V, ZERO), 0).value == pytest.approx(
        (1 + 1.5 + 2.5) / 3
    )
    assert weighted.doubly_robust(ValuePredictions(ZERO, ZERO, ZERO), 0).value == pytest.approx(
        19 / 6
    )
    assert weighted.effective_episodes == pytest.approx(3.5**2 / 4.25)


def test_the_logging_policy_gets_the_logged_return():
    weighted = ImportanceSampling(ZERO, REWARDS, ENDED, 0.5)
    found = [weighted.per_decision(0).value, weighted.self_normalised(0).value]
    assert (*found, weighted.effective_episodes) == pytest.approx((7 / 3, 7 / 3, 3))


def test_an_impossible_action_zeroes_its_own_episode_only():
    weighted = ImportanceSampling(np.array([-np.inf, 0, 0, 0, 0]), REWARDS, ENDED, 0.5)
    assert weighted.last_weights.tolist() == [0, 1, 1]


@pytest.mark.every(4)
def test_intervals_hold_the_truth_in_90_of_100_logs():
    """Up to three steps. Action 1 pays 1 and noise. Action 0 pays noise, and ends the episode."""
    chance, logged_chance, gamma, count = 0.8, 0.6, 0.9, 300
    truth = sum(gamma**t * chance ** (t + 1) for t in range(3))
    held = dict.fromkeys(["per_decision", "self_normalised", "doubly_robust"], 0)
    for seed in range(100):
        rng = np.random.default_rng(seed)
        actions = rng.random((count, 3)) < logged_chance
        real = np.cumsum(~actions, axis=1) - ~actions == 0
        ended, actions = (~actions | (np.arange(3) == 2))[real], actions[real]
        ratios = np.where(actions, chance / logged_chance, (1 - chance) / (1 - logged_chance))
        weighted = ImportanceSampling(
            np.log(ratios), actions + rng.normal(size=len(actions)), ended, gamma
        )
        wrong_model = ValuePredictions(2.0 * actions, np.full(len(actions), 2 * chance), 0 * ratios)
        for name in held:
            draws = getattr(weighted, name)(*[wrong_model] * (name == "doubly_robust"), seed)
            found = interval(name, draws)
            assert found.high - found.low < 1
            held[name] += found.low <= truth <= found.high
    assert min(held.values()) >= 90, held
