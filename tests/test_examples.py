import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_an_environment_of_ones_own():
    # Standing still earns about -30, and the straight way about -1.3.
    assert runpy.run_path(f"{EXAMPLES}/own_jax_env.py")["result"].mean > -2.5


def test_learning_from_a_log():
    result = runpy.run_path(f"{EXAMPLES}/learn_from_a_log.py")
    assert result["cold"] > 2.5
    assert result["warm"] < 1
