"""The layer in float64, and how far a recipe may lie from it. Nothing here shares arithmetic with the emulator."""
