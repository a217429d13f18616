"""Benchmarks, metrics and verdicts. Every comparison is paired."""
