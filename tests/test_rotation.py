"""The sample of expensive cases reaches every one of them, and can be run again."""

import collections
import subprocess
import types

import pytest
import rotation


def case(name, mark=None):
    return types.SimpleNamespace(
        nodeid=f"test_file.py::{name}",
        name=name,
        originalname=name.partition("[")[0],
        get_closest_marker=lambda wanted: mark if mark and mark.name == wanted else None,
    )


def sample(cases, number, *arguments, everything=False):
    config = types.SimpleNamespace(
        option=types.SimpleNamespace(all=everything, rotation=number),
        args=arguments,
        hook=types.SimpleNamespace(pytest_deselected=lambda items: None),
    )
    rotation.pytest_collection_modifyitems(config, items := list(cases))
    return [item.name for item in items]


@pytest.mark.parametrize("count", [1, 6, 7])
@pytest.mark.parametrize(("mark", "period"), [(pytest.mark.every(3), 3), (pytest.mark.dear, 20)])
def test_consecutive_rotations_run_each_case_once_in_even_shares(mark, period, count):
    cases = [case("test_cheap"), *(case(f"test[{i}]", mark) for i in range(count))]
    samples = [sample(cases, 1234 + step) for step in range(period)]
    runs = collections.Counter(name for names in samples for name in names)
    assert runs == {"test_cheap": period, **{f"test[{i}]": 1 for i in range(count)}}
    assert max(map(len, samples)) - min(map(len, samples)) <= 1
    assert len(sample(cases, 0, everything=True)) == count + 1


def test_cases_with_the_same_turn_run_together():
    cases = [case(name, pytest.mark.every(2, turn=name == "c")) for name in "abc"]
    assert [sample(cases, number) for number in (0, 1)] == [["a", "b"], ["c"]]


def test_a_case_that_is_named_runs_out_of_turn():
    cases = [case(f"test[{i}]", pytest.mark.every(2, turn=1)) for i in range(2)]
    assert sample(cases, 0, "test_file.py") == []
    assert sample(cases, 0, "test_file.py::test[1]") == ["test[1]"]
    assert sample(cases, 0, "test_file.py::test") == ["test[0]", "test[1]"]


def test_the_rotation_changes_with_the_commit_alone(tmp_path):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    found = []
    for message in "ab":
        commit = ["commit", "--quiet", "--allow-empty", "--no-gpg-sign", "-m", message]
        subprocess.run([*git, *commit], check=True)
        found += [rotation.rotation_of(tmp_path) for _ in range(2)]
    assert found[0] == found[1] != found[2] == found[3]
