"""INT8 ranges from calibration caches and other tools."""
