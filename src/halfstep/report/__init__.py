"""The commands' results, and their forms for a terminal and for JSON."""
