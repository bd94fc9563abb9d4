"""Which launcher the settings ask for."""

from trainlane.launch.base import Launcher
from trainlane.launch.local import LocalLauncher
from trainlane.settings import Settings


def launcher_name(settings: Settings) -> str:
    return "local"


def launcher_for(settings: Settings) -> Launcher:
    return LocalLauncher()
