"""From seconds to shares, causes and commands. The seconds are given, so nothing here is timed."""

import dataclasses
from typing import Annotated

import pytest
from toys import Tally, small

import fulltilt as ft
from fulltilt.cli import run_flags
from fulltilt.cli.commands.doctor import _without
from fulltilt.core.algorithm import Task
from fulltilt.core.settings import Setting
from fulltilt.diagnosis import causes, machine, remedies, report
from fulltilt.profiling import shares
from fulltilt.profiling.clock import DETAILS
from fulltilt.profiling.load import Load
from fulltilt.profiling.profile import EnvTiming, Profile
from fulltilt.runs.options import Options
from fulltilt.system import processor
from fulltilt.training.setup import sources
from fulltilt.training.setup.resolve import configure
from fulltilt.training.trials import workload
from fulltilt.training.trials.downscale import Downscaling


def seconds(**given):
    return dict.fromkeys((*shares.ALL, *DETAILS), 0.0) | given


def configured(algo, name="Pendulum-v1", **options):
    source = sources.open_source(name)
    task = Task(*sources.spaces_of(source), 1000)
    config = configure(algo, task, source, None, 0, Options(**options), print)
    return config, workload.program_of(config)


def profile_of(spent, **known):
    return Profile(
        description="Some program.",
        status="finished",
        seconds=shares.on_critical_path(seconds(**spent)),
        steps=1000,
        peak_memory_bytes=1,
        platform="cpu",
        load=Load([], 0, [], []),
        **known,
    )


def test_a_profile_of_any_program_is_enough_for_a_report():
    timing = EnvTiming(0.02, 0.0, cpu_fraction=0.1, compile_fraction=0)
    spent = {"environment": 6, "learner": 2, "compile": 2}
    found = report.of(profile_of(spent, env_timing=timing, env_cpu_fraction=0.1, flops=80))
    assert (found.cause, found.shares["environment"]) == ("waiting environment", 0.6)
    assert (found.seconds, found.flops) == (10, 10)
    assert "A step takes 20 ms" in found.explanation
    assert report.of(profile_of(spent)).cause == "slow environment"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Searcher(Tally):
    depth: Annotated[int, Setting("Levels of a search.", cost="acting")] = 8
    passes: Annotated[int, Setting("Passes over the data.", cost="updates")] = 6


@pytest.mark.parametrize(
    ("phase", "changes"), [("inference", {"depth": 4}), ("learner", {"passes": 3})]
)
def test_a_setting_that_declares_its_cost_is_halved(phase, changes):
    found = remedies.candidates(configured(Searcher())[0], causes.Cause(phase, "", ""), {phase: 1})
    assert remedies.Remedy(changes, changes_learning=True) in found


def test_the_slower_of_two_overlapping_sides_is_charged():
    # The host works for 4 s and waits for 6, beside a learner that is busy for all 10.
    found = shares.on_critical_path(seconds(environment=4, learner=6, learner_beside_seconds=10))
    assert (found["environment"], found["learner"], found["hidden_seconds"]) == (0, 10, 4)
    found = shares.on_critical_path(seconds(environment=9, learner=1, learner_beside_seconds=4))
    assert (found["environment"], found["learner"], found["hidden_seconds"]) == (9, 1, 3)
    assert shares.of(found)["environment"] == 0.9


@pytest.mark.parametrize(
    ("expected", "spent", "computing", "width"),
    [
        ("waiting environment", {"environment": 5}, 0.1, 8),
        ("computing environment", {"environment": 5}, 0.9, 8),
        ("slow resets", {"environment": 5, "reset_seconds": 4}, 0.9, 8),
        ("tiny updates", {"learner": 5, "compile": 50}, 0.9, 8),
        ("large network", {"learner": 5}, 0.9, 1024),
        ("frequent inference", {"inference": 5}, 0.9, 8),
        ("heavy inference", {"inference": 5}, 0.9, 1024),
        ("slow replay", {"replay": 5}, 0.9, 8),
        ("recompiling", {"compile": 6, "recompile_seconds": 5}, 0.9, 8),
    ],
)
def test_causes(expected, spent, computing, width):
    config, program = configured(small("ddpg", hidden=(width, width)), kernels="plain")
    profile = profile_of({"environment": 1, "learner": 1} | spent, env_cpu_fraction=computing)
    assert causes.bottleneck(workload.with_workload(profile, config, program, 1)).name == expected


def test_remedies_that_change_what_is_learned_are_marked():
    config, _ = configured(ft.PPO(num_envs=4, rollout_length=512), twin=False, workers=0)
    cause = causes.Cause("environment", "waiting environment", "")
    found = remedies.candidates(
        config, cause, {"environment": 0.9, "learner": 0.1}, has_jax_port=True
    )
    marks = {" ".join(remedy.flags): remedy.changes_learning for remedy in found}
    assert marks["--twin"] is marks["--workers 4"] is False
    assert marks["--num-envs 16 --rollout-length 128"] is True


@pytest.mark.parametrize(
    ("words", "flags", "left"),
    [
        ("sac --hidden 8 8 Pendulum-v1 --seed 1", "--hidden 4 4", "sac Pendulum-v1 --seed 1"),
        ("sac --no-twin Pendulum-v1 --workers=2", "--jax-env --workers 0", "sac Pendulum-v1"),
        ("bc --precision float32 log.csv", "--precision bfloat16", "bc log.csv"),
    ],
)
def test_a_remedy_replaces_the_flags_that_it_changes(words, flags, left):
    parser = run_flags.parser_for("doctor", words.split())
    assert _without(parser, words.split(), flags.split()) == left.split()


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, 0.5),
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        (
            "5:memory:/\n4:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "25000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            0.25,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1"}, float("inf")),
    ],
)
def test_a_quota_is_noticed(membership, files, expected, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(processor, "_CGROUPS", tmp_path)
    monkeypatch.setattr(processor, "_MEMBERSHIP", tmp_path / "membership")
    assert processor.quota() == expected
    said = machine.findings(Load([], 0, [], []))
    assert any("quota" in text for text in said) == (expected < 1)


def test_a_trial_of_raw_frames_has_a_small_replay():
    algo, options = ft.DQN.preset("atari"), Options(compress=False)
    source = sources.open_source("ALE/Qbert-v5", options.atari)
    changes = Downscaling.of(algo, source, options, 0, 1e11).changes(algo)
    assert changes["buffer_size"] * 4 * 84 * 84 <= 200_000_000


def test_other_load_is_noticed():
    assert "Other programs use 0.8" in machine.findings(Load([1.0], 0.8, [], []))[-1]
