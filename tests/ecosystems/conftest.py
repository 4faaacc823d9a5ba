import jax
import pytest


@pytest.fixture(autouse=True)
def allow_rank_promotion():
    """The other tests forbid it, but these libraries' own code relies on it."""
    with jax.numpy_rank_promotion("allow"):
        yield
