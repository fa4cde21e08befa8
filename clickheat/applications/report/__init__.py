"""Figures and HTML pages that present results computed by other packages."""
