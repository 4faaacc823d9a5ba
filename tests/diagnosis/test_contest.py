from types import SimpleNamespace

import pytest

from fulltilt.diagnosis import contest
from fulltilt.diagnosis.remedies import Remedy

PLAIN, SLOW, QUICK = (Remedy(x, False) for x in ({}, {"threads": 1}, {"threads": 2}))


@pytest.mark.parametrize(
    ("deadline", "order", "plain_seconds"),
    [
        (0, [SLOW], 60),
        (25, [SLOW, QUICK], 60),
        (45, [SLOW, QUICK, QUICK, PLAIN], 70),
        (1000, [SLOW, QUICK, *[QUICK, PLAIN] * 3], 75),
    ],
)
def test_spare_time_goes_to_the_best_and_the_plain_run(deadline, order, plain_seconds, monkeypatch):
    asked = []

    def attempt(remedy):
        asked.append(remedy)
        return {None: 80, 1: 90, 2: 30}[remedy.changes.get("threads")], True

    monkeypatch.setattr(contest, "time", SimpleNamespace(perf_counter=lambda: 10 * len(asked)))
    plain = contest.Entrant(PLAIN, [60], 10, fits=True)
    _, untried = contest.hold(plain, [SLOW, QUICK], attempt, deadline, print)
    assert (asked, plain.seconds) == (order, plain_seconds)
    assert untried == [QUICK] * (QUICK not in order)
