"""Fitted models and their calibration: everything that a run needs to predict. `clickheat.training` fits them."""
