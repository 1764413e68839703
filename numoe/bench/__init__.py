"""The GPU benchmark behind `numoe bench`. `cases`, `results`, `report` and `plot` work without torch or a GPU."""

import lazy_loader

# __init__.pyi lists the public names. Each is imported when first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
