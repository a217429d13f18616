"""Products and gathers on weights that have a scale for each block, which stay as narrow as they are stored."""
