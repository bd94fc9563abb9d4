"""What a terminal shows. The lines for a pipe are seen by the tests of whole runs."""

import io
import re

from trainlane.client.display import Display
from trainlane.console import Event


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_bar_gives_way_to_one_line_and_users_text_is_neither_markup_nor_control(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    display = Display(terminal := Terminal())
    display.show(Event("step", "train"))
    display.show(Event("note", "the class [bold]a\x1b[2J"))
    for done in (1, 2000):
        display.show(Event("progress", "training", done=done, total=2000, detail="[loss] 0.5"))
    display.close()
    written = terminal.getvalue()
    plain = re.sub(r"\x1b\[[?\d;]*[a-zA-Z]", "", written)
    assert "the class [bold]a [2J" in plain and "\x1b[2J" not in written
    assert "1/2000" in plain and plain.count("training 2,000/2,000 [loss] 0.5") == 1
    assert written.rfind("\x1b[?25h") > written.rfind("\x1b[?25l")  # the cursor is back
