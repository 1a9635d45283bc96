"""The templates from which an export's source files are written."""

import jinja2


def templates_of(package: str | None) -> jinja2.Environment:
    """Those in the package's folder `templates`."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader(package or ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
