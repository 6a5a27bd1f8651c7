"""Lets a notebook ask an object for a summary and a picture."""

from importlib import import_module


class Displayable:
    def _repr_html_(self) -> str:
        # Jupyter asks the object itself. This is the one call from data to `report`, and only a notebook makes it.
        html: str = import_module("nndump.report.notebook").notebook_html(self)
        return html
