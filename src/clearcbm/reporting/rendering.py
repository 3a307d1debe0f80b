"""The Jinja environment for `templates/`. HTML templates escape every value."""

import re
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from clearcbm import __version__
from clearcbm.reporting.contributions import format_signed
from clearcbm.reporting.formatting import format_interval, format_metric, sort_class_names
from clearcbm.reporting.phrases import format_percent, humanize_name
from clearcbm.reporting.referral import format_thresholds
from clearcbm.reporting.warnings import is_significantly_below


def render_template(template_name: str, **context: object) -> str:
    """Render `templates/<template_name>` with `context`. An undefined variable raises an error."""
    return _get_environment().get_template(template_name).render(version=__version__, **context)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("clearcbm.reporting"),
        autoescape=select_autoescape(["html"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "escape_markdown": lambda text: re.sub(r"([\\`*_\[\]<>|&#!~$])", r"\\\1", str(text)),
        "format_integer": "{:,}".format,
        "format_interval": format_interval,
        "format_metric": lambda metrics, name: format_metric(name, metrics.get(name)),
        "format_percent": format_percent,
        "format_signed": format_signed,
        "format_thresholds": format_thresholds,
        "humanize_name": humanize_name,
        "sort_class_names": sort_class_names,
    }
    environment.tests["significantly_below"] = is_significantly_below
    return environment
