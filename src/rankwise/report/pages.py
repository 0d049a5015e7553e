"""Renders offline pages: one file each, which loads nothing and runs only our own script."""

import base64
import functools
import hashlib
from pathlib import Path

import jinja2
from markupsafe import Markup

from rankwise.records.finding import name_ranks
from rankwise.support.text import as_plain_text
from rankwise.support.units import format_size

_TEMPLATES = Path(__file__).with_name("templates")


def render_page(name: str, *, title: str, **context: object) -> bytes:
    """Fill `templates/<name>.html`, which extends `base.html`, and inline `<name>.css` and `<name>.js`.

    The page's policy allows only those two by their hashes, so `style=` and `onclick=` attributes do
    nothing: use classes, and SVG attributes for geometry.
    """
    style = _asset("base.css") + _asset(f"{name}.css")
    script = _asset(f"{name}.js")
    policy = (
        f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'; "
        "base-uri 'none'; form-action 'none'"
    )
    template = _environment().get_template(f"{name}.html")
    page = template.render(context, title=title, policy=policy, style=Markup(style), script=Markup(script))
    return page.encode()


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_without_control_characters,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(bytes=format_size, ranks=name_ranks)
    return environment


def _without_control_characters(value: object) -> object:
    return as_plain_text(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _asset(name: str) -> str:
    path = _TEMPLATES / name
    return path.read_text(encoding="utf-8") if path.exists() else ""


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
