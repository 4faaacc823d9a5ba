"""The gain of each combination of remedies, from the short turns that they took in one run."""

import statistics
from collections import Counter, defaultdict

from fulltilt.diagnosis.scripts.records import Turn

# A combination with fewer turns than this is not judged.
_FEWEST_TURNS = 3


def speedups(turns: list[Turn]) -> dict[frozenset[str], float]:
    """Over the script as it is, for the same steps and updates. Empty if there were too few turns.

    A turn may fall in a rollout or among the updates, so whole turns are not compared. Each kind of
    interval gets its median cost under each combination, and is weighted by how often it occurs.
    """
    counts, costs = Counter[str](), defaultdict[tuple[frozenset[str], str], list[float]](list)
    for turn in turns:
        for kind, (count, seconds) in turn.intervals.items():
            counts[kind] += count
            costs[turn.remedies, kind].append(seconds / count)
    typical = {key: statistics.median(each) for key, each in costs.items()}
    none = frozenset[str]()
    taken = Counter(turn.remedies for turn in turns if turn.intervals)
    if taken[none] < _FEWEST_TURNS:
        return {}

    # What the medians leave out, such as a checkpoint now and then, no remedy is taken to shorten.
    rest = sum(
        seconds - (count * typical[turn.remedies, kind] if (none, kind) in typical else 0)
        for turn in turns
        for kind, (count, seconds) in turn.intervals.items()
    )

    def whole_run(remedies: frozenset[str]) -> float:
        return max(rest, 0) + sum(
            count * typical.get((remedies, kind), typical[none, kind])
            for kind, count in counts.items()
            if (none, kind) in typical
        )

    judged = (remedies for remedies, count in taken.items() if remedies and count >= _FEWEST_TURNS)
    return {remedies: whole_run(none) / whole_run(remedies) for remedies in judged}
