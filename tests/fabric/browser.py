"""Headless Chromium, on a page in a file."""

import os
import re
import subprocess
import tempfile

_QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-sync"]


def render(page, picture, height=1600):
    """Take a screenshot, and give what reached the console. A load that was refused or failed shows there too."""
    with tempfile.TemporaryDirectory() as profile:
        command = ["chromium-headless-shell", *_QUIET, "--disable-component-update", f"--user-data-dir={profile}"]
        command += ["--no-sandbox"] * (os.geteuid() == 0) + ["--enable-logging=stderr", "--hide-scrollbars"]
        command += ["--disable-lcd-text", f"--window-size=1200,{height}", f"--screenshot={picture}", page.as_uri()]
        log = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stderr
    return re.findall(r":CONSOLE\b.*", log)
