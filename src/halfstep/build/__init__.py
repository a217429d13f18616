"""The build pipeline: calibrate, plan, check and tune."""
