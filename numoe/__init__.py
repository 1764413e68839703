"""Mixture-of-Experts layers for NVIDIA GPUs, written in Python, with a bit-exact CPU emulator."""

import lazy_loader

__version__ = "0.2.0"

# __init__.pyi lists the public names. Each is imported when first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
