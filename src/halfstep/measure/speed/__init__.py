"""Times engines in interleaved rounds."""
