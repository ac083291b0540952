"""Federated conformal risk control for segmentation. `__init__.pyi` lists what is exported."""

import lazy_loader

__version__ = "0.6.0"

# Each name is imported on first use, so that a command loads only what it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
