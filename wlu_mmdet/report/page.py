"""Render tables and pictures as one self-contained HTML page."""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

import jinja2
from PIL import Image

from .tables import Table


class Gallery(NamedTuple):
    """A section of a page that shows pictures."""

    title: str
    pictures: Sequence[tuple[str, Image.Image]]  # (caption, picture)
    note: str = ""
    photos: bool = False  # embed as JPEG, which is much smaller than PNG for photos


def render(title: str, lines: Sequence[str], parts: Sequence[Table | Gallery]) -> str:
    """Return an HTML page with a title, a paragraph for each line, and a section for each part."""
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    pages.filters["inline"] = _data_url
    return pages.get_template("page.html").render(title=title, lines=lines, parts=parts)


def _data_url(picture: Image.Image, photo: bool) -> str:
    file, kind = io.BytesIO(), "jpeg" if photo else "png"
    picture.save(file, kind, quality=90, subsampling=0)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
