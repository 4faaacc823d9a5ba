import runpy
from pathlib import Path

import onnxruntime
import pytest

import fulltilt as ft

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_an_environment_of_ones_own():
    # Standing still earns about -30, and the straight way about -1.3.
    assert runpy.run_path(f"{EXAMPLES}/own_jax_env.py")["result"].mean > -2.5


def test_learning_from_a_log():
    result = runpy.run_path(f"{EXAMPLES}/learn_from_a_log.py")
    assert result["cold"] > 2.5
    assert result["warm"] < 1


@pytest.mark.learns
def test_a_transformer_as_encoder_learns_loads_and_exports():
    result = runpy.run_path(f"{EXAMPLES}/transformer_encoder.py")
    assert result["recalled"] == 1
    histories, algo = result["histories"].astype("float32"), result["algo"]
    ft.export(result["run"], "policy.onnx")
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": histories})
    assert (actions == (histories[:, 0, 0] > 0)).all()

    saved = ft.train(algo, result["data"], steps=1, out="run")
    with pytest.raises(ft.InputError, match="encoder of its own"):
        ft.load("run")
    assert (ft.load("run", algo=algo).q_values(histories) == saved.q_values(histories)).all()


def test_cue_recall_pays_for_the_cue_after_eight_blank_steps():
    env = runpy.run_path(f"{EXAMPLES}/cue_recall.py")["CueRecall"]()
    for mistake in (0, 1):
        cue = env.reset(seed=3)[0].argmax()
        lights, rewards, ends, *_ = zip(*(env.step(cue ^ mistake) for _ in range(10)), strict=True)
        assert [x.tolist() for x in lights[:9]] == [[0] * 5] * 8 + [[0, 0, 0, 0, 1]]
        assert (rewards, ends) == ((0,) * 9 + (1 - mistake,), (False,) * 9 + (True,))
