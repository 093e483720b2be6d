"""Fills in the Jinja2 templates in templates/: generated C, linker scripts and starter files."""

import jinja2

from edgectl._internal import places
from edgectl._internal.abi import ABI


def render(template: str, **values: object) -> str:
    """Returns the template's text for these values. Every template also gets `abi`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(places.TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(template).render(abi=ABI, **values)
