"""A trained policy in a server's hands: copied, sent to other processes, given any batch."""

import copy
import multiprocessing
import pickle

import numpy as np
import pytest
from toys import Counter, small, train

import fulltilt as ft
from fulltilt.deploy import policy as policy_module

ROWS = np.random.default_rng(0).normal(size=(70, 2)).astype(np.float32)


@pytest.fixture(scope="module")
def run():
    return train(small("sac"), lambda: Counter(), 1)


def test_a_policy_an_actor_and_a_run_can_be_copied_and_pickled(run):
    expected = run.policy(ROWS[0])
    for copied in (copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
        assert copied(run.policy)(ROWS[0]) == expected
    assert copied(run).policy(ROWS[0]) == expected
    assert copied(run).dataset().checksum() == run.dataset().checksum()
    assert copied(run.actor()).step(ROWS[0]) == pytest.approx(expected)


def test_any_batch_is_served_by_a_few_programs(run, monkeypatch):
    monkeypatch.setattr(policy_module, "_LARGEST_BATCH", 32)
    policy, traced, decide = copy.copy(run.policy), [], policy_module.Policy.decide

    def counting(self, weights, window, info):
        traced.append(len(window[0]))
        return decide(self, weights, window, info)

    monkeypatch.setattr(policy_module.Policy, "decide", counting)
    each = np.array([policy(row) for row in ROWS])
    for count in (*range(17, 33), 0, 70):
        np.testing.assert_allclose(policy(ROWS[:count]), each[:count], atol=1e-6)
    assert traced == [1, 32, 0, 8]
    np.testing.assert_allclose(run.actor().step(ROWS[:3]), each[:3], atol=1e-6)


def act_with(policy):
    return policy(ROWS[0])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_of_a_process_that_used_jax_is_refused_and_does_not_hang(run):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for task in [(act_with, [run.policy]), (train, [small("sac"), "Pendulum-v1", 1])]:
            with pytest.raises(ft.InputError, match="spawn"):
                pool.apply_async(*task).get(30)
