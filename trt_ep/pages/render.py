"""Fills a template in this folder. Each page extends `base.html`, which holds `style.css`."""

from __future__ import annotations

from trt_ep.spec.terminal import printable
from trt_ep.spec.units import format_size
from trt_ep.spec.wording import counted, some


def render(template: str, **values: object) -> str:
    """Returns the page. Every value is escaped, so that a name from a model stays text."""
    import jinja2  # Only a program that makes a page pays for this import.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trt_ep", "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(size=format_size, counted=counted, some=some)
    return environment.get_template(template).render(values)


def _printable(value: object) -> object:
    """Spells out the characters that would reorder the text around them. A macro's markup is a subclass of str."""
    return printable(value) if type(value) is str else value
