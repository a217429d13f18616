"""trtexec's flags, measurements and output."""
