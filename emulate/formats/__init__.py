"""How tensors are stored: element types, scales, GGUF's blocks, the presets, and the quantisers."""

from emulate.formats.format import Format
from emulate.formats.presets import FORMAT_NAMES, PRESETS, resolve_format, resolve_formats, stored_forms

__all__ = ["FORMAT_NAMES", "PRESETS", "Format", "resolve_format", "resolve_formats", "stored_forms"]
