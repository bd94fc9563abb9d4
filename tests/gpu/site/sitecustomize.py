"""Calls a function of `tests.gpu.hooks` in each rank that a real node starts."""

import os
import traceback

if "RANK" in os.environ and (name := os.environ.pop("TRAINLANE_TEST_HOOK", "")):
    try:
        from tests.gpu import hooks

        getattr(hooks, name)()
    except BaseException:  # Python would go on without it
        traceback.print_exc()
        os._exit(1)
