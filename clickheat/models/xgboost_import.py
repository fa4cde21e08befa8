"""Import XGBoost safely. Other modules take `xgboost` from here.

PyTorch and XGBoost each load an OpenMP runtime. On macOS, a process can crash if XGBoost's is loaded first.
"""

import sys

if sys.platform == "darwin":
    import torch  # noqa: F401

import xgboost

__all__ = ["xgboost"]
