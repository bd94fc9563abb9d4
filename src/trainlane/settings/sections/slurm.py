"""What a Slurm job asks for."""

from trainlane.settings.fields import Section


class Slurm(Section):
    pass
