"""From a graph that takes and returns its state to one that updates it where it lies."""
