"""The Jinja environment of the HTML reports, which escapes all user text."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from tabular.report import tables
from tabular.report.escaping import escape_control_characters

TEMPLATE_ENVIRONMENT = Environment(
    loader=PackageLoader("tabular.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
)


def render_fragment(view: tables.ResultView) -> str:
    """Render `view` as an HTML fragment for a notebook."""
    return TEMPLATE_ENVIRONMENT.get_template("fragment.html").render(view=view)
