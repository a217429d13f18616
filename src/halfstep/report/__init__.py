"""The commands' results for a terminal, as JSON and as HTML."""
