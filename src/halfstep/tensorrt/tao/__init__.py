"""TAO Deploy's specs and preprocessing."""
