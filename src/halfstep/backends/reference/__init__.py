"""The NumPy definition of every layer, which the other backends are tested against."""
