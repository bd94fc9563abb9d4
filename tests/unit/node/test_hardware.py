"""The sensors, the files that they fill, and what they cost."""

import csv
import sys
import time
from types import SimpleNamespace

import pytest

from tests.support.command import wait_for
from tests.support.sysfs_trees import Tree
from trainlane.node import gpus, hardware
from trainlane.node.cgroup import Cgroup
from trainlane.node.sensors import sensors
from trainlane.node.sysfs import Sysfs
from trainlane.settings.sections.monitor import Monitor
from trainlane.workspace import hwstat

CGROUPS = {
    "0::/pod/main": {
        "pod/cpu.max": "50000 100000",
        "pod/main/cpu.max": "max 100000",
        "pod/main/cpu.stat": "usage_usec 2500000\nuser_usec 2000000",
        "pod/main/memory.max": "1000000",
        "pod/main/memory.current": "700000",
        "pod/main/memory.stat": "active_file 5\ninactive_file 200000",
        "pod/main/io.stat": "8:0 rbytes=10 wbytes=20 rios=1\n8:16 rbytes=1 wbytes=2 rios=1",
    },
    "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n2:blkio:/docker/abc": {
        "cpu,cpuacct/cpu.cfs_quota_us": "50000",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
        "cpu,cpuacct/cpuacct.usage": "2500000000",
        "memory/memory.limit_in_bytes": "1000000",
        "memory/memory.usage_in_bytes": "700000",
        "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200000",
        "blkio/blkio.throttle.io_service_bytes": "8:0 Read 11\n8:0 Write 22\n8:0 Total 33\nTotal 33",
    },
}


@pytest.mark.parametrize("membership", CGROUPS, ids=["v2", "v1"])
def test_cpu_and_memory_are_measured_within_the_containers_limits(tmp_path, membership):
    tree = Tree(tmp_path).files({f"fs/cgroup/{name}": text for name, text in CGROUPS[membership].items()})
    (tmp_path / "cgroup").write_text(membership)
    cgroup = Cgroup(tree.root, tmp_path / "cgroup")
    assert (cgroup.cores(), cgroup.cpu_seconds(), cgroup.disk_bytes()) == (0.5, 2.5, (11, 22))
    assert (cgroup.memory(), cgroup.memory_limit()) == (500_000, 1_000_000)


def readings(devices):
    return [{name: gauge() for name, gauge in gpu.gauges.items()} for gpu in devices]


def test_nvidia_gpus_are_read_through_nvml(tmp_path, monkeypatch):
    import pynvml

    answers = {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "570.1",
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetName": lambda _: "NVIDIA H100",
        "nvmlDeviceGetUtilizationRates": lambda gpu: pynvml.c_nvmlUtilization_t(gpu=90 + gpu),
        "nvmlDeviceGetMemoryInfo": lambda _: pynvml.c_nvmlMemory_t(used=7 << 30),
        "nvmlDeviceGetPowerUsage": lambda _: 412_500,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    assert readings(gpus.find(Sysfs(tmp_path))) == [
        {"use_percent": use, "memory_bytes": 7 << 30, "power_watts": 412.5} for use in (90, 91)
    ]


def test_amd_gpus_are_read_from_sysfs(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", SimpleNamespace())
    card = {
        "vendor": "0x1002",
        "gpu_busy_percent": 88,
        "mem_info_vram_used": 4096,
        "hwmon/hwmon3/power1_input": 3 * 10**8,
    }
    tree = Tree(tmp_path).files({f"class/drm/renderD128/device/{name}": text for name, text in card.items()})
    tree.files({"class/drm/renderD129/device/vendor": "0x8086"})
    assert readings(gpus.find(Sysfs(tree.root))) == [{"use_percent": 88, "memory_bytes": 4096, "power_watts": 300}]


class Sampled:
    def __init__(self, folder, found):
        self.table, self.log = folder / "a-hwstat.csv", folder / "a-metrics.log"
        self.sampler = hardware.Sampler(lambda: found, 0.05, self.table, self.log)
        self.wait()

    def rows(self):
        return list(csv.DictReader(self.table.read_text().splitlines())) if self.table.exists() else []

    def wait(self):
        before = len(self.rows())
        wait_for(lambda: len(self.rows()) >= before + 2)

    def end(self):
        self.wait()
        self.sampler.stop()
        return hwstat.read(self.table)


def test_rdma_counters_are_in_words_and_a_missing_one_is_not_zero(tmp_path):
    tree = Tree(tmp_path).roce("net1", "mlx5_0", "10.1.0.2").roce("net2", "mlx5_1", "10.2.0.2")
    tree.counters("mlx5_0", port_xmit_data=100, port_rcv_data=0, out_of_sequence=5, packet_seq_err=0)
    tree.counters("mlx5_1", port_xmit_data=0, port_rcv_data=0)
    sampled = Sampled(tmp_path, sensors([], Cgroup(), tmp_path, Sysfs(tree.root), [], []))
    for name, value in {"counters/port_xmit_data": 250_100, "hw_counters/out_of_sequence": 8}.items():
        (tmp_path / "new").write_text(str(value))
        (tmp_path / "new").replace(tree.port("mlx5_0") / name)
    summary = hardware.summary(sampled.end())
    assert summary[-2].startswith("mlx5_0:1 RDMA: sent ") and summary[-2].endswith("received 0 B, errors 3")
    assert hwstat.read(sampled.table)["mlx5_0:1_rdma_sent_bytes_per_s"].total == pytest.approx(1e6, rel=0.03)
    assert summary[-1] == "mlx5_1:1 RDMA: sent 0 B, received 0 B, errors unavailable"
    assert "disk used" in sampled.log.read_text()


def test_a_sensor_that_fails_leaves_a_blank_and_the_others_go_on(tmp_path):
    state = {"gpu0_use_percent": 50}
    sampled = Sampled(tmp_path, [lambda: {"gpu0_use_percent": state["gpu0_use_percent"]}, lambda: {"memory_bytes": 7}])
    state.clear()
    columns = sampled.end()
    assert [(row["gpu0_use_percent"], row["memory_bytes"]) for row in sampled.rows()][-1] == ("", "7")
    assert columns["gpu0_use_percent"].mean == pytest.approx(50)


def test_a_sensor_that_fails_at_first_is_recorded_once_it_works(tmp_path):
    state = {}
    gpu = gpus.Gpu("amd", "MI250X", "", {"use_percent": lambda: state["use"]})
    sampled = Sampled(tmp_path, sensors([gpu], Cgroup(), tmp_path, Sysfs(tmp_path), [], []))
    state["use"] = 70
    assert sampled.end()["gpu0_use_percent"].peak == 70


def test_a_long_file_is_thinned_and_half_a_line_is_ignored(tmp_path):
    rows = "".join(f"{5 * n},{n % 2 * 200}\n" for n in range(1, 10_001))
    (path := tmp_path / "a.csv").write_text(f"elapsed_seconds,net1_tx_bytes_per_s\n{rows}50005,9999")
    (column,) = hwstat.read(path).values()
    assert (column.total, column.mean, column.peak) == (5_000_000, 100, 200) and 100 < len(column.curve) <= 240


def test_sampling_takes_under_a_hundredth_of_a_core(tmp_path):
    tree = Tree(tmp_path)
    for n in range(8):
        tree.roce(f"net{n}", f"mlx5_{n}", f"10.{n}.0.2").counters(f"mlx5_{n}", port_xmit_data=1, port_rcv_data=1)
    clock = []
    found = sensors([], Cgroup(), tmp_path, Sysfs(tree.root), [], [])
    sampled = Sampled(tmp_path, [*found, lambda: clock.append(time.thread_time()) or {}])
    sampled.wait()
    sampled.end()
    share = (clock[-1] - clock[1]) / (len(clock) - 2) / Monitor().interval
    print(f"sampling takes {share:.3%} of a core")
    assert share < 0.01


def long_table(path, count, damage=()):
    """Uneven intervals, and a column that is measured only in every third row."""
    lines = [f"{2 * n + n % 2},{n % 7},{'' if n % 3 else n}" for n in range(1, count + 1)]
    for number, line in enumerate(damage, 1):
        lines.insert(number * count // (len(damage) + 1), line)
    path.write_text("\n".join(["elapsed_seconds,a,b", *lines, ""]))
    return path


def test_days_of_samples_are_read_without_a_python_call_for_each(tmp_path):
    path, calls = long_table(tmp_path / "a.csv", 50_000), []
    hwstat.read(path)  # imports
    sys.setprofile(lambda *_: calls.append(None))
    try:
        hwstat.read(path)
    finally:
        sys.setprofile(None)
    assert len(calls) < 5000


@pytest.mark.parametrize("count", [30, 300_000])
def test_totals_means_and_peaks_leave_out_damaged_lines_only(tmp_path, count):
    damage = ["1,9,9", "9e9,nan,9", "9e9,inf,9", "9e9,x,9", "9e9,9,9,9", ",9,9", "", "\0\0\0"]
    columns = hwstat.read(long_table(tmp_path / "a.csv", count, damage))
    seconds = {n: 3 if n % 2 else 1 for n in range(1, count + 1)}
    for name, values in {"a": {n: n % 7 for n in seconds}, "b": {n: n for n in seconds if n % 3 == 0}}.items():
        total, column = sum(value * seconds[n] for n, value in values.items()), columns[name]
        assert (column.total, column.peak) == (total, max(values.values()))
        assert column.mean == total / sum(map(seconds.get, values))
        assert column.curve[-1][0] == 2 * count and len(column.curve) <= 240
