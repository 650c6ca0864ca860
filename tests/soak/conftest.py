import faulthandler
import sys

import pytest


@pytest.fixture(autouse=True)
def _watchdog():
    """A hung GPU never returns to Python, so nothing gentler can report it."""
    faulthandler.dump_traceback_later(900, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()
