"""Which Halfstep this is. Every release keeps this module and its function, as others ask it."""

import hashlib
from functools import cache
from pathlib import Path

import halfstep


@cache
def release() -> str:
    """The version, and the source too, which differs between two checkouts of one version."""
    digest = hashlib.sha256()
    for source in sorted(Path(halfstep.__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return f"{halfstep.__version__} (source {digest.hexdigest()[:8]})"
