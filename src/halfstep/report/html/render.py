"""Fills the template. Every string is escaped, and the page may run no script but its own and fetch nothing."""

import base64
import hashlib
from importlib.resources import files

import jinja2
from markupsafe import Markup

import halfstep
from halfstep.progress import printable
from halfstep.report.html.pages import page_of
from halfstep.report.sentences import split_advice
from halfstep.results import Result


def html_text(result: Result) -> str:
    folder = files(__package__)
    template, style, script = ((folder / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=_visible, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(template).render(
        page=page_of(result),
        findings=result.findings,
        split_advice=split_advice,
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=halfstep.__version__,
    )


def _visible(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
