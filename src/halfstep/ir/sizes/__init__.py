"""Sizes as expressions in the inputs' free dimensions, and the guards that say for which sizes a program holds."""
