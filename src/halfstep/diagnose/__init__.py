"""Where and why one engine departs from another, and the search for a plan that departs little."""
