"""An engine as a shared library that needs no Python."""
