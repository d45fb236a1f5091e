"""Render tables and pictures as one self-contained HTML page."""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from .tables import number


class Gallery(NamedTuple):
    """A section of a page that shows pictures."""

    title: str
    pictures: Sequence[tuple[str, Image.Image]]  # (caption, picture)
    photos: bool = False  # embed as JPEG, which is much smaller than PNG for photos


def render(title: str, template: str = "page.html", **content: Any) -> str:
    """Return an HTML page. The default template takes ``lines``, and then ``parts``."""
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    pages.filters.update(inline=_data_url, number=number)
    return pages.get_template(template).render(title=title, **content)


def _data_url(picture: Image.Image, photo: bool) -> str:
    file, kind = io.BytesIO(), "jpeg" if photo else "png"
    picture.save(file, kind, quality=90, subsampling=0)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
