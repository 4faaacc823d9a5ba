import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fulltilt.engine.distributed.unroll_queue import UnrollQueue

ENVS = st.lists(st.integers(0, 3), min_size=1, max_size=4, unique=True)


@given(st.lists(st.tuples(ENVS, st.sampled_from(["step"] * 5 + ["fail"])), min_size=5, max_size=60))
def test_each_step_is_in_one_unroll_and_a_failure_loses_only_an_open_one(events):
    store, open_rows, expected = UnrollQueue([np.int64(0)] * 2, 4, 3), [[], [], [], []], []
    for time, (envs, event) in enumerate(events):
        if event == "fail":
            assert store.discard(np.array(envs)) == sum(len(open_rows[env]) for env in envs)
        else:
            store.start_rows(np.array(envs), [envs])
            store.finish_rows(np.array(envs), [time])
        for env in envs:
            open_rows[env] = [*open_rows[env], [env, time]] if event == "step" else []
            if len(open_rows[env]) == 3:
                expected.append(open_rows[env])
                open_rows[env] = []
    assert len(store) == len(expected)
    if expected:
        assert np.stack(store.take(len(store))).T.tolist() == expected
