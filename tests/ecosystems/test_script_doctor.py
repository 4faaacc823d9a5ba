import sys
from pathlib import Path

import pytest

import fulltilt as ft

pytest.importorskip("stable_baselines3")


def test_remedies_are_switched_within_one_further_run_of_a_real_script():
    Path("train.py").write_text(
        "import stable_baselines3 as sb3\n"
        "print(file=open('starts', 'a'), flush=True)\n"
        "sb3.PPO('MlpPolicy', 'CartPole-v1', n_steps=128).learn(10**7)\n"
    )
    found = ft.doctor([sys.executable, "train.py"], seconds=8, try_=True, quiet=True)
    assert Path("starts").read_text() == "\n\n"
    assert found.shares["unexplained"] < 0.15
    judged = [*found.no_help, *(change.edits for change in found.advice)]
    for remedy in ("fused=True", "validate_args"):
        assert any(remedy in edit for edits in judged for edit in edits)
    assert found.equivalent.command.startswith("fulltilt train ppo CartPole-v1")
