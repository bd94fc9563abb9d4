"""Headless Chromium, on a page in a file."""

import json
import os
import re
import subprocess
import tempfile

_QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-sync"]
LAPTOP = (1366, 650)  # what a browser leaves of 1366x768

_MEASURE = """<script>
const box = document.querySelector(%s).getBoundingClientRect();
console.log("visible:" + (box.height > 0 && box.bottom <= innerHeight && box.right <= innerWidth));
</script>"""


def render(page, picture, size=(1200, 1600)):
    """Take a screenshot, and give what reached the console. A load that was refused or failed shows there too."""
    with tempfile.TemporaryDirectory() as profile:
        command = ["chromium-headless-shell", *_QUIET, "--disable-component-update", f"--user-data-dir={profile}"]
        command += ["--no-sandbox"] * (os.geteuid() == 0) + ["--enable-logging=stderr", "--hide-scrollbars"]
        command += [
            "--disable-lcd-text",
            f"--window-size={size[0]},{size[1]}",
            f"--screenshot={picture}",
            page.as_uri(),
        ]
        log = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stderr
    return re.findall(r":CONSOLE\b.*", log)


def is_on_first_screen(page, selector, scratch):
    """Whether all of an element shows on a laptop. The page allows no script, so a copy without that rule is asked."""
    copy = scratch / "measured.html"
    copy.write_text(re.sub("<meta http-equiv.*", "", page.read_text()) + _MEASURE % json.dumps(selector))
    (line,) = render(copy, scratch / "measured.png", LAPTOP)
    assert "visible:" in line, line
    return "visible:true" in line
