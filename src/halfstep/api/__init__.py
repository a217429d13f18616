"""One function per command, with the names of the command and of its options."""
