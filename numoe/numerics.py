"""The emulator's descriptions of a layer's arithmetic, which are part of numoe's API."""

from emulate.formats import Format
from emulate.recipe import Recipe
from emulate.routing import Routing

__all__ = ["Format", "Recipe", "Routing"]
