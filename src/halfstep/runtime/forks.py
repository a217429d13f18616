"""Mends, in a forked child, what the parent's other threads were holding."""

import sys
import threading
from functools import cached_property


def unlock_cached_properties() -> None:
    """Until Python 3.12, all objects of a class share one lock for each cached property."""
    for name, module in list(sys.modules.items()) if sys.version_info < (3, 12) else ():
        if name.startswith("halfstep."):
            classes = [each for each in vars(module).values() if isinstance(each, type)]
            for member in (member for each in classes for member in vars(each).values()):
                if isinstance(member, cached_property):
                    vars(member)["lock"] = threading.RLock()
