"""Where and why one engine departs from another."""
