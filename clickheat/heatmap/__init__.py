"""Heatmap layouts, row schemas, compiled kernels, the renderer, and conversion to images."""
