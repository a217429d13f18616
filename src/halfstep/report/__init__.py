"""Results as JSON, and as documents that are drawn for a terminal or as HTML."""
