"""How a file becomes a sample, and what the outputs mean."""
