"""Calibration, precision plans, and writing a plan into a graph."""
