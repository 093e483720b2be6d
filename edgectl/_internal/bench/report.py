"""Writes a run as one self-contained HTML file, with tables and plots."""

from pathlib import Path
from typing import Any

import jinja2

from edgectl._internal import places
from edgectl._internal.bench import plots, tables


def write(run: dict[str, Any], path: Path) -> None:
    loader = jinja2.FileSystemLoader(places.TEMPLATES / "report")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = environment.get_template("report.html.j2").render(run=run, plots=plots.of, tables=tables)
    with places.writing(path) as temporary:
        temporary.write_text(page, encoding="utf-8")
