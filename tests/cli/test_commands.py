import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import matplotlib.image
import pytest
from toys import assert_same_arrays, checkpoint

import fulltilt as ft
from fulltilt import algos
from fulltilt.cli import main
from fulltilt.core import settings

SMALL = "--hidden 16 16 --batch-size 8 --learning-starts 20 --buffer-size 1e3 --eval-episodes 2"


def fulltilt(line):
    return main(line.split())


def command(line):
    return [sys.executable, "-m", "fulltilt", *line.split()]


def test_train_resume_eval_and_plot(capsys):
    assert fulltilt(f"train DQN CartPole-v1 --steps 300 --no-double {SMALL}") == 0
    printed = capsys.readouterr()
    assert "JAX port" in printed.err
    assert "300/300" in printed.err
    assert "\x1b" not in printed.err
    (folder,) = Path("runs").iterdir()
    assert f"Saved in {folder}" in printed.out
    algo = ft.load(folder).algo
    assert (algo.hidden, algo.double, algo.buffer_size) == ((16, 16), False, 1000)

    assert fulltilt(f"resume {folder} --steps 400") == 0
    assert "400 steps and 95 updates" in capsys.readouterr().out
    assert fulltilt(f"eval {folder} --episodes 3 --json") == 0
    assert json.loads(capsys.readouterr().out)["returns"] == ft.evaluate(folder, episodes=3).returns
    assert fulltilt(f"eval {folder} --best --episodes 2") == 0
    assert f"Mean return {ft.load(folder).summary['best_return']:.1f}" in capsys.readouterr().out
    assert fulltilt(f"plot {folder}") == 0
    assert matplotlib.image.imread(folder / "curve.png").std() > 0
    assert fulltilt(f"plot {folder} --out curve.doc") == 2


def test_a_real_dataset_from_the_command_line(real_data, capsys):
    assert (
        fulltilt(f"train td3bc {real_data}/d3rlpy_pendulum.h5 --steps 50 {SMALL} --out a$b$") == 0
    )
    assert fulltilt("resume a$b$ --steps 60") == fulltilt("plot a$b$ --out loss.svg") == 0
    assert fulltilt("eval a$b$") == 2
    assert "--env" in capsys.readouterr().err
    assert fulltilt("eval a$b$ --env Pendulum-v1 --episodes 1") == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean train?"),
        ("train", "ALGO"),
        ("train --steps 5 sac Pendulum-v1", "ALGO"),
        ("train sacc Pendulum-v1", "Did you mean sac?"),
        ("train sac", "SOURCE"),
        ("train sac Pendulum-v1 --batchsize 3", "Did you mean --batch-size"),
        ("train sac Pendulum-v1 --steps many", "--steps"),
        ("train sac Pendulum-v1 --gamma 2", "from 0 to 1"),
        ("train td3 Pendulum-v1 --preset fast", "It has none"),
        ("train sac Pendulum-v0", "Pendulum-v1"),
        ("resume nowhere", "holds no run"),
        ("eval nowhere", "holds no run"),
        ("plot nowhere", "holds no run"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_bad_input_is_one_line_and_status_2(line, message, capsys):
    assert fulltilt(line) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", algos.CLASSES)
def test_help_lists_every_setting(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        fulltilt(f"train {name} --help")
    text = capsys.readouterr().out
    assert all(f"--{f.name.replace('_', '-')}" in text for f in settings.fields(algos.named(name)))
    assert ">>>" not in text
    assert name in algos.SUMMARIES


@pytest.mark.parametrize("line", ["--help", "train --help", "eval --help", "plot --help"])
def test_help_does_not_load_jax(line):
    imports = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(command(line), capture_output=True, text=True, env=imports, check=True)
    assert "usage:" in done.stdout
    assert "fulltilt.cli" in done.stderr
    assert "jax" not in done.stderr


@pytest.mark.parametrize(
    ("number", "flag"), [(signal.SIGINT, "--twin"), (signal.SIGTERM, "--no-twin")]
)
@pytest.mark.optimised
@pytest.mark.every(4)
def test_a_signal_saves_and_another_process_goes_on_exactly(number, flag):
    line = f"train td3 Pendulum-v1 {SMALL} {flag} --eval-every 0 --log-every 500 --quiet"
    two_devices = {**os.environ, "JAX_NUM_CPU_DEVICES": "2"}
    process = subprocess.Popen(command(f"{line} --steps 1e9 --out cut"), env=two_devices)
    try:
        log, deadline = Path("cut/metrics.csv"), time.monotonic() + 300
        while not (log.exists() and log.read_text().count("\n") > 1):
            assert process.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.02)
        process.send_signal(number)
        assert process.wait(60) == 130
    finally:
        process.kill()
    total = ft.load("cut").summary["steps"] + 100
    assert (
        fulltilt(f"resume cut --steps {total}")
        == fulltilt(f"{line} --steps {total} --out whole")
        == 0
    )
    assert_same_arrays(ft.load("cut").policy.arrays, ft.load("whole").policy.arrays)
    replays = [{k: v for k, v in checkpoint(p).items() if "replay" in k} for p in ("cut", "whole")]
    assert_same_arrays(*replays)


@pytest.mark.optimised
@pytest.mark.dear
def test_a_second_start_finds_its_programs_compiled(tmp_path):
    def entries_after(seed):
        line = f"train ddpg Pendulum-v1 {SMALL} --steps 30 --eval-every 0 --seed {seed}"
        subprocess.run(
            command(line), env={**os.environ, "XDG_CACHE_HOME": str(tmp_path)}, check=True
        )
        return {path.name for path in tmp_path.rglob("jit_block*")}

    assert entries_after(0) == entries_after(1) != set()


def test_objects_in_cycles_are_finalised_as_the_process_ends():
    program = (
        "import sys, fulltilt.cli as cli; sys.argv = ['fulltilt', '--version']; cli.main()\n"
        "class Cycle:\n    def __del__(self): print('finalised')\n"
        "cycle = Cycle(); cycle.itself = cycle; del cycle"
    )
    assert "finalised" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_a_reader_that_stops_early_gets_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-u", "-m", "fulltilt", "--help"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (1, b"")
