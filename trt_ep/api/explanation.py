"""What `explain()` returns."""

from __future__ import annotations

import dataclasses
import html
import json

from trt_ep.explaining.graphviz import as_dot
from trt_ep.explaining.page import as_html
from trt_ep.explaining.records import Report
from trt_ep.explaining.text import as_text


class Explanation(Report):
    """What runs where, and why. Printed, it gives the causes of the cuts, and then the steps that matter most."""

    def __str__(self) -> str:
        return as_text(self)

    def to_json(self) -> str:
        """Returns every field and every step, as JSON text."""
        return json.dumps(dataclasses.asdict(self), indent=2)

    def to_html(self) -> str:
        """Returns one page with pictures, which needs no network."""
        return as_html(self)

    def _repr_html_(self) -> str:
        """Shows the page in a notebook. The frame keeps the two style sheets apart."""
        style = "width: 100%; height: 640px; border: 0; resize: vertical"
        return (
            f'<iframe sandbox title="What runs where" style="{style}" srcdoc="{html.escape(self.to_html())}"></iframe>'
        )

    def to_dot(self) -> str:
        """Returns the steps and the tensors between them, for Graphviz."""
        return as_dot(self)
