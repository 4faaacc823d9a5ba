from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import pytest
from toys import Counter, small, train

import fulltilt as ft
from fulltilt.training import env_ownership


def claim(*sources):
    with env_ownership.claimed(*sources):
        return True


def test_an_environment_object_serves_one_thread_at_a_time():
    env = Counter()
    with ThreadPoolExecutor(1) as pool:
        with env_ownership.claimed(env):
            assert claim(env)
            assert pool.submit(claim, Counter(), Counter, "Counter-v0", None).result()
            for source, other in ((env, None), (Counter, gym.Wrapper(env))):
                with pytest.raises(ft.InputError, match="another thread"):
                    pool.submit(train, small("ddpg"), source, 1, env=other).result()
        assert pool.submit(claim, env).result()
