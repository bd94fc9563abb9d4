"""Preference tuning."""

from trainlane.settings.fields import Section, setting


class Dpo(Section):
    beta: float = setting(0.1, "How firmly the model is held to its reference: more keeps it closer.", gt=0)
