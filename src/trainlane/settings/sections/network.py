"""The fabric between the nodes."""

from typing import Literal

from trainlane.settings.fields import Names, Section, setting


class Network(Section):
    attachments: Names = setting([], "Multus networks for every pod, each as `[NAMESPACE/]NAME[@INTERFACE]`.")
    rdma_resource: Names = setting([], "Device resources for every pod, each as `NAME` or `NAME=COUNT`.")
    capabilities: Names = setting([], "Linux capabilities, such as `IPC_LOCK`. The restricted pod policy refuses them.")
    interfaces: Names = setting(
        [],
        "The interfaces that carry training traffic, by name or as `hsn*`. Unset: the secondary ones.",
        old="NETWORK_INTERFACE",
    )
    rdma: Literal["auto", "require", "off"] = setting(
        "auto",
        "`require` fails rather than fall back to TCP; `off` forces TCP on the same interfaces.",
        old="ENABLE_RDMA",
    )
    traffic_class: int | None = setting(
        None, "RoCE's traffic class, as the switches expect it: DSCP x 4 plus the ECN bits.", ge=0, le=255
    )
    service_level: int | None = setting(None, "The service level; on a VLAN, the priority.", ge=0, le=15)
    ib_timeout: int | None = setting(None, "An RDMA transfer is retried after 4.096 us x 2^this.", ge=0, le=31)
    gpudirect_level: Literal["auto", "LOC", "PIX", "PXB", "PHB", "SYS"] = setting(
        "auto", "How far apart a GPU and a NIC may be for GPUDirect."
    )
    probe_seconds: int = setting(180, "The time that ranks have to connect and pass the first all-reduce.", ge=1)
