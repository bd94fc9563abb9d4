"""The fabric between the nodes."""

from typing import Literal

from trainlane.settings.fields import Names, Section, setting


class Network(Section):
    attachments: Names = setting([], "Multus networks for every pod, each as `[NAMESPACE/]NAME[@INTERFACE]`.")
    rdma_resource: Names = setting([], "Device resources for every pod, each as `NAME` or `NAME=COUNT`.")
    capabilities: Names = setting([], "Linux capabilities, such as `IPC_LOCK`. The restricted pod policy refuses them.")
    interfaces: Names = setting([], "The interfaces that carry training traffic. Unset: the secondary ones.")
    rdma: Literal["auto", "require", "off"] = setting("auto", "`require` fails rather than fall back to TCP.")
