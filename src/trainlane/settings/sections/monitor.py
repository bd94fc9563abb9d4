"""What is measured on the nodes."""

from trainlane.settings.fields import Section, setting


class Monitor(Section):
    interval: float = setting(5, "Seconds between samples of the hardware; 0 for none.", ge=0)
