import psutil
import pytest

from fulltilt.system import memory, processor


@pytest.mark.parametrize(
    ("membership", "limited", "unlimited"),
    [
        ("0::/job/task", "job/memory.max", "job/task/memory.max"),
        ("4:memory:/job", "memory/job/memory.limit_in_bytes", "memory/memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_a_nested_control_group_counts(
    membership, limited, unlimited, tmp_path, monkeypatch
):
    limit = psutil.Process().memory_info().rss + 50_000_000
    for name, text in {"membership": membership, limited: limit, unlimited: "max"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(processor, "_CGROUPS", tmp_path)
    monkeypatch.setattr(processor, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_container_limit", memory._container_limit.__wrapped__)
    assert memory.available_bytes() == pytest.approx(50_000_000, rel=0.2)
