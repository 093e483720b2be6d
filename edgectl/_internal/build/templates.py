"""Fills in the Jinja2 templates in templates/: generated C, linker scripts and starter files."""

from edgectl._internal import places
from edgectl._internal.abi import ABI
from edgectl._internal.build import cache


def render(template: str, **values: object) -> str:
    """Returns the template's text for these values. Every template also gets `abi`."""
    import jinja2  # slow to import

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(places.TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(template).render(abi=ABI, **values)


def render_cached(template: str, **values: int | list[int] | list[list[int]]) -> str:
    """Like `render`, but through the build cache, which spares a cached build loading Jinja2."""
    path = cache.entry(template, values)
    return cache.cached(path, lambda to: to.write_text(render(template, **values))).read_text()
