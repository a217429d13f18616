"""Times each layer's tactics on the target."""
