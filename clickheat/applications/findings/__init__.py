"""Findings: the funnel steps and session groups with significantly fewer orders than expected."""
