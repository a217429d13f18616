"""Runs the regions and the control flow that `lowering/flow` has cut a graph into."""
