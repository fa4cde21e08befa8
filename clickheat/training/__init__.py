"""Fit, tune, calibrate and compare models. `selection.train_and_select_model` is the entry point."""
