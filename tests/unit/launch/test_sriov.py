"""The SR-IOV operator's objects. tests/cluster has a real API server validate them."""

import json

import pytest
import yaml

from tests.support.command import trainlane
from trainlane.errors import InputError
from trainlane.launch import sriov


def test_setup_prints_a_policy_and_a_network_for_each_port():
    ports = ["--sriov", "ens1f0=192.168.1.0/24", "--sriov", "ens2f0np0=fd00:2::/64,vlan=7"]
    printed = trainlane("setup", "--namespace", "ml", *ports).stdout
    made = {(item["kind"], item["metadata"]["name"]): item.get("spec") for item in yaml.safe_load_all(printed)}
    policy, network = (made[kind, "roce-ens2f0np0"] for kind in ("SriovNetworkNodePolicy", "SriovNetwork"))
    assert (policy["isRdma"], policy["deviceType"]) == (True, "netdevice")
    assert policy["nicSelector"] == {"pfNames": ["ens2f0np0"]} and policy["resourceName"] == network["resourceName"]
    assert (network["networkNamespace"], network["vlan"]) == ("ml", 7)
    assert json.loads(network["ipam"])["range"] == "fd00:2::/64"
    assert "attachments: [roce-ens1f0, roce-ens2f0np0]" in printed and ("Role", "trainlane") in made


@pytest.mark.parametrize(
    ("ports", "namespace", "words"),
    [
        (["ens1f0"], "ml", "PORT=SUBNET"),
        (["a=10.0.0.1/24"], "ml", "no valid subnet"),
        (["a=10.0.0.0/24,vlan=5000"], "ml", "4094"),
        (["a=10.0.0.0/24", "A=10.1.0.0/24"], "ml", "twice"),
        (["a=10.0.0.0/16", "b=10.0.1.0/24"], "ml", "overlap"),
        (["a=10.0.0.0/24"], "", "--namespace"),
    ],
)
def test_bad_ports_are_refused(ports, namespace, words):
    with pytest.raises(InputError, match=words):
        sriov.objects(ports, namespace=namespace)
