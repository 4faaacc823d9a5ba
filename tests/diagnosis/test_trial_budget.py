from types import SimpleNamespace

import pytest

from fulltilt.diagnosis import trial_budget
from fulltilt.diagnosis.remedies import Remedy

SLOW, QUICK = (Remedy({"threads": count}, False) for count in (1, 2))


@pytest.mark.parametrize(
    ("deadline", "seconds", "gains", "untried"),
    [
        (0, 60, [(SLOW, 0.5)], [QUICK]),
        (25, 60, [(QUICK, 3), (SLOW, 0.5)], []),
        (45, 80, [(QUICK, 2), (SLOW, 0.5)], []),
    ],
)
def test_spare_time_goes_to_the_best_remedy(deadline, seconds, gains, untried, monkeypatch):
    asked = []

    def attempt(remedies, until):
        asked.append(remedies)
        found = (
            [80, 40]
            if remedies == [trial_budget.NO_CHANGE, QUICK]
            else [120 if SLOW in remedies else 20]
        )
        return [trial_budget.Forecast(x, True) for x in found]

    monkeypatch.setattr(trial_budget, "time", SimpleNamespace(perf_counter=lambda: 10 * len(asked)))
    outcome = trial_budget.spend(60, [SLOW, QUICK], attempt, deadline, print)
    assert outcome == (seconds, [(*pair, True) for pair in gains], untried)
