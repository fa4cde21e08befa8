"""Audience selection, campaign uplift against a control group, and monitoring of a model on later events."""
