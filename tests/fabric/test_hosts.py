"""The real node command on separate hosts, joined by a link that can be counted, slowed and cut."""

import pytest
from PIL import Image

from tests.fabric import browser, hosts
from trainlane import client
from trainlane.report import verdict
from trainlane.report.facts import Facts
from trainlane.workspace import Workspace

SHORT = ["data.max_samples=640", "train.eval_epochs=0", "train.save_epochs=0"]
HEALTHY = [*SHORT, "train.max_steps=40", "monitor.interval=1"]
SLOWED = [
    *SHORT,
    "data.max_eval_samples=16",
    "task=tests.fabric.slowed:Slowed",
    "train.batch_size=4",
    "train.max_steps=8",
]


def counted():
    return {(name, link): hosts.counters(name, link) for name in ("n1", "n2") for link in ("eth0", "net1")}


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    """A run that names no interface, and what the kernel counted meanwhile."""
    before = counted()
    space = Workspace.at(tmp_path_factory.mktemp("healthy"))
    run = hosts.pipeline(space, *HEALTHY)
    rises = {key: {way: now[way] - before[key][way] for way in now} for key, now in counted().items()}
    return Facts(run), rises


def speed(run):
    statement = verdict.statements(Facts(run))[2]
    assert statement.text in run.report.read_text()
    print(statement)
    return statement


def errors(diagnosis):
    return [finding for finding in diagnosis.findings if finding.level == "error"]


def test_traffic_crosses_net1_and_the_metrics_agree_with_the_kernel(healthy):
    facts, kernel = healthy
    gradients = 40 * 77_754 * 4
    for node, name in enumerate(("n1", "n2")):
        assert kernel[name, "net1"]["tx"] > gradients > 50 * kernel[name, "eth0"]["tx"]
        assert (facts.run.attempt("train-1").path / f"{name}-hwstat.csv").exists()
        for way, expected in kernel[name, "net1"].items():
            measured = facts.hardware[node][f"net1_{way}_bytes_per_s"].total
            print(f"{name} net1 {way}: {measured:,.0f} B, kernel {expected:,} B; eth0 {kernel[name, 'eth0'][way]:,} B")
            assert measured == pytest.approx(expected, rel=0.1)
    transport = verdict.statements(facts)[1]
    assert transport.headline == "TCP over net1" and "sent on net1" in transport.text


def test_a_healthy_run_passes_preflight_and_is_limited_by_compute(healthy):
    facts, _ = healthy
    print(
        f"pre-flight took {max(s.seconds for s in facts.surveys):.3f} s + {facts.probe.seconds:.3f} s among the ranks"
    )
    assert {finding.level for finding in facts.findings} == {"ok"}
    assert speed(facts.run).headline.startswith("Limited by compute")


def test_the_report_renders_without_a_network_or_a_console_error(healthy, tmp_path):
    run = hosts.pipeline(healthy[0].run.workspace, *HEALTHY, evaluated=True)  # it is trained, so no job starts
    report, picture = run.report, tmp_path / "report.png"
    assert browser.render(report, picture) == []
    colours = {colour for _, colour in Image.open(picture).convert("RGB").getcolors(1 << 24)}
    assert (0x26, 0x67, 0xD0) in colours  # of the curves and the bars, so the styles were applied
    for selector in ("#verdict", "#weakest tr:nth-child(2)"):
        assert browser.is_on_first_screen(report, selector, tmp_path)
    assert not browser.is_on_first_screen(report, "footer", tmp_path)
    (loading := tmp_path / "loading.html").write_text(report.read_text() + '<img src="missing.png">')
    assert "Content Security Policy" in browser.render(loading, picture)[0]


def test_a_slowed_link_is_called_communication(space):
    with hosts.slowed("n1", "8mbit"), hosts.slowed("n2", "8mbit"):
        run = hosts.pipeline(space, *SHORT, "train.batch_size=8", "train.max_steps=8")
    assert speed(run).headline == "Limited by communication"
    assert Facts(run).probe.bus_bandwidth == pytest.approx(1e6, rel=0.9)


def test_a_slowed_loader_is_called_data(space):
    statement = speed(hosts.pipeline(space, *SLOWED, "cluster.env.SLOW=loader"))
    assert statement.headline == "Limited by data" and "mostly for decoding" in statement.text


def test_a_slowed_rank_is_named(space):
    statement = speed(hosts.pipeline(space, *SLOWED, "cluster.env.SLOW=rank1"))
    assert statement.headline == "Limited by compute on rank 1" and "node 1 (n2)" in statement.text


def test_the_doctor_singles_out_a_slow_node_and_a_small_dev_shm(space):
    with hosts.slowed("n3", "4mbit"), hosts.as_launcher(n2="mount -t tmpfs -o size=64m tmpfs /dev/shm"):
        diagnosis = client.doctor("quickstart", ["cluster.nodes=3"], workspace=space.root)
    faults = {finding.check: finding for finding in diagnosis.findings if finding.level != "ok"}
    print(*faults.values(), sep="\n")
    assert faults.keys() == {"slow-node", "shm"} and all(finding.fix for finding in faults.values())
    assert "Node 2 (n3) is slow" in faults["slow-node"].message
    assert faults["shm"].host == "n2" and "64 MiB" in faults["shm"].message


def test_the_doctor_catches_an_unshared_workspace(space):
    with hosts.as_launcher(n2=f"mount -t tmpfs tmpfs {space.root}"):
        (finding,) = errors(client.doctor("quickstart", workspace=space.root))
    print(finding)
    assert finding.check == "sharing" and "ReadWriteMany" in finding.fix and "n2" in finding.message


def test_a_missing_interface_fails_the_run_before_torch_is_loaded(space):
    with pytest.raises(SystemExit) as ended:
        hosts.pipeline(space, *SHORT, "network.interfaces=net9")
    run = space.run("run")
    assert ended.value.code == 1 and "net9 (network.interfaces) is missing" in run.report.read_text()
    assert not run.attempt("train-1").heartbeat(0).exists()


def test_a_fabric_that_drops_everything_fails_in_time_and_names_the_peers(space):
    with hosts.shaped("n2", "pfifo", "limit", "0"), hosts.as_launcher():
        (finding,) = errors(client.doctor("quickstart", ["network.probe_seconds=2"], workspace=space.root))
    print(finding)
    assert all(words in finding.message for words in ("n1 net1", "n2 net1", "GID", "network.traffic_class"))
