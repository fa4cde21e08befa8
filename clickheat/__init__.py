"""Predict purchases, churn or any other outcome from heatmaps of an event log.

Each name is imported on first use, so that `import clickheat` and `clickheat --help` start quickly.
"""

import os

import lazy_loader

# ONNX Runtime reads this on import. Every entry point and Dask worker imports this package before it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
