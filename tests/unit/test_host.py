import os
from functools import partial

import pytest

from tests.support import mishaps, samples, steps
from trainlane import host


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/box", {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        ("2:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 2),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cores_follow_the_quota_on_a_large_host(tmp_path, monkeypatch, cgroup, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name, text in {"proc/self/cgroup": cgroup, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host.cpu_count(tmp_path) == cores


@pytest.mark.parametrize(("quota", "threads", "loaders"), [(0.5, 1, 0), (2, 2, 0), (4, 3, 1)])
def test_processes_threads_and_loaders_follow_the_quota(space, digits, tmp_path, monkeypatch, quota, threads, loaders):
    files = {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": f"{quota * 100000:.0f} 100000\n"}
    root = samples.write(tmp_path / "root", files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(host, "cpu_count", partial(host.cpu_count, root))
    given = [f"data.source={digits}", "model.name=mnist-cnn", "train.max_steps=1"]
    assert steps.run(space, "run", *given, hook=partial(mishaps.under_a_quota, root)).result.world_size == 1
    assert (root / "threads").read_text() == f"{threads} {loaders}"
