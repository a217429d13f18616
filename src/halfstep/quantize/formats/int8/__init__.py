"""INT8: its format, its scales and how they are written."""
