"""A table whose right reading is known, for tests that spoil it."""

import numpy as np
import pandas as pd

import fulltilt as ft


def patients(count=40, steps=None):
    """Half are women. Each step has a small cost, but the last has the outcome and terminates."""
    random = np.random.default_rng(0)
    sizes = np.full(count, steps) if steps else random.integers(4, 9, count)
    patient, step = (
        np.repeat(np.arange(count), sizes),
        np.concatenate([np.arange(n) for n in sizes]),
    )
    last = step == np.repeat(sizes, sizes) - 1
    return pd.DataFrame(
        {
            "patient_id": [f"P{number}" for number in patient],
            "step": step,
            "sofa": random.normal(size=len(step)).round(4),
            "pulse": random.normal(80, 9, len(step)).round(4),
            "action": random.integers(3, size=len(step)),
            "reward": np.where(last, np.where(patient % 4, 100, -100), -random.random(len(step))),
            "terminated": last.astype(int),
        }
    )


def load(frame, **reading):
    frame.to_csv("log.csv", index=False)
    return ft.Dataset.load("log.csv", **reading)


def is_man(frame):
    return frame.patient_id.factorize()[0] >= frame.patient_id.nunique() // 2


def shuffled(frame):
    return frame.sample(frac=1, random_state=0)


def hours_as_dates(hours):
    return pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, unit="h")


def with_next(frame):
    """The next observations in columns of their own, which are blank on an episode's last row."""
    following = frame.groupby("patient_id")[["sofa", "pulse"]].shift(-1)
    return frame.join(following.add_prefix("next_"))


def assert_reads_as(data, frame, observed=("sofa", "pulse")):
    """The same episodes, endings, rewards and transitions, with the episodes in any order."""
    assert [name for name, _ in data.observation_spec.columns] == list(observed)
    following = frame.sofa.shift(-1).where(frame.terminated == 0, frame.sofa)
    written = np.float32([frame.sofa, frame.action, frame.reward, frame.terminated, following])
    seen, next_seen = data.observations[:, 0], data.next_observations[:, 0]
    read = np.float32([seen, data.actions, data.rewards, data.terminations, next_seen])
    assert sorted(read.T.tolist()) == sorted(written.T.tolist())
    assert not data.truncations.any()
    returns = frame.groupby("patient_id").reward.sum()
    np.testing.assert_allclose(np.sort(data.episode_returns), np.sort(returns), atol=1e-4)
