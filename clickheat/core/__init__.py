"""Errors, configuration, atomic output, progress, durations and metrics."""
