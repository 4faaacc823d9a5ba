"""The cross-entropy method, and the comparison of contexts."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fulltilt.algos.common import chunking
from fulltilt.algos.model_based import cem, relations

KEY = jax.random.key(0)


def plain_gaps(values):
    return abs(values[:, :, None] - values[:, None]).mean(0)


@pytest.mark.parametrize("count", [1, 7, 24])
def test_gaps_are_a_metric_with_the_plain_values_and_gradient(count):
    random = np.random.default_rng(0)
    values, weights = (np.float32(random.normal(size=(n, 6))) for n in (count, 6))
    gaps = np.asarray(jax.jit(relations.mean_gaps)(values))
    np.testing.assert_allclose(gaps, plain_gaps(values), atol=1e-6)
    assert (gaps == gaps.T).all()
    assert not gaps.diagonal().any()
    assert (gaps[:, None] <= gaps[:, :, None] + gaps[None] + 1e-6).all()
    ours, plain = (
        jax.jit(jax.grad(lambda x, f=f: (weights * f(x)).sum()))(values)
        for f in (relations.mean_gaps, plain_gaps)
    )
    np.testing.assert_allclose(ours, plain, atol=1e-6)


def test_similarity_ignores_scale_and_has_no_gradient():
    distances = jnp.array([[0.0, 2.0], [2.0, 0.0]])
    for scale in (1, 50):
        found = relations.similarities(scale * distances, 0.5)
        np.testing.assert_allclose(found, [[1, math.exp(-4)], [math.exp(-4), 1]], rtol=1e-5)
    assert not jax.grad(lambda x: relations.similarities(x, 0.5).sum())(distances).any()


def test_identical_contexts_are_wholly_similar_with_a_finite_gradient():
    same = jnp.ones((3, 4))
    assert (relations.similarities(relations.mean_gaps(same), 0.6) == 1).all()
    assert not jax.grad(lambda x: relations.mean_gaps(x).sum())(same).any()


def test_the_relational_loss_is_cross_entropy_with_soft_labels():
    logits, same = jnp.array([[2.0, -1.0], [0.5, 1.0]]), jnp.eye(2)
    for similarity in (0.0, 0.3):
        plain = optax.sigmoid_binary_cross_entropy(logits, same + similarity * (1 - same)).mean()
        assert abs(relations.relational_loss(logits, same, similarity) - plain) < 1e-5
        unsure = relations.relational_loss(0 * logits, same, similarity)
        assert unsure == pytest.approx(math.log(2), abs=1e-5)


def test_candidates_stay_in_bounds_and_the_search_finds_the_best_plan():
    goal, widest = jnp.array([[[[0.3], [-0.6], [1.0]]]]), []

    def score(tried, key):
        jax.debug.callback(widest.append, abs(tried).max())
        return -((tried - goal) ** 2).sum((2, 3))

    start = jnp.array([[[0.0], [0.0], [0.95]]])
    plan = cem.improve(score, start, cem.Search(200, 20, 8), KEY)
    np.testing.assert_allclose(plan, goal[0], atol=0.02)
    assert 0.99 < max(widest) <= 1


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_score_that_is_not_finite_ranks_last(bad):
    def score(tried, key):
        first = tried[:, :, 0, 0]
        return jnp.where((first > 0) | jnp.array([[False], [True]]), bad, first)

    some, none = cem.improve(score, jnp.zeros((2, 1, 1)), cem.Search(50, 5, 3), KEY).ravel()
    assert -0.1 < some <= 0
    assert abs(none) <= 1


@pytest.mark.parametrize("at_once", [0, 1, 4, 6])
def test_work_in_pieces_gives_the_whole_result(at_once):
    assert chunking.chunked_vmap(jnp.square, jnp.arange(6), at_once).tolist() == [
        0,
        1,
        4,
        9,
        16,
        25,
    ]
