"""Find an installed font that can draw a text."""

import functools

from anyascii import anyascii
from matplotlib import font_manager
from PIL import ImageFont


@functools.cache
def legible(text: str) -> tuple[str, str]:
    """Return the text and a font file that can draw it. Transliterate the text if no font can."""
    default = font_manager.findfont("DejaVu Sans")
    if text.isascii():
        return text, default
    for path in [default, *sorted(font_manager.findSystemFonts())]:
        try:
            font = font_manager.get_font(path)
            ImageFont.truetype(path, 12)  # fails for bitmap fonts of a fixed size
        except (OSError, RuntimeError):
            continue
        if "Resort" not in font.family_name and all(font.get_char_index(ord(c)) for c in text):
            return text, path
    return anyascii(text), default


font_at = functools.cache(ImageFont.truetype)
