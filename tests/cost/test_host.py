import pytest

from oarlock.cost import host


@pytest.mark.parametrize(
    ("groups", "file"),
    [("0::/a/b", "a/memory.max"), ("4:cpu,memory:/a", "cpu,memory/a/memory.limit_in_bytes")],
)
def test_a_containers_limit_counts(monkeypatch, tmp_path, groups, file):
    for name, text in {"proc/self/cgroup": groups, f"sys/fs/cgroup/{file}": "1000000"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "proc/meminfo").write_text("SwapTotal: 2 kB")
    monkeypatch.setattr(host, "_ROOT", tmp_path)
    assert (host.memory_bytes(), host.memory_bytes(with_swap=True)) == (10**6, 10**6 + 2048)
