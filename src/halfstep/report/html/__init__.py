"""A result as one HTML file that needs no network."""

import os

from halfstep.files import write_text
from halfstep.results import Result


def write_report(result: Result, path: str | os.PathLike[str] | None) -> None:
    if path is not None:
        from halfstep.report.html.render import html_text

        write_text(path, html_text(result))
