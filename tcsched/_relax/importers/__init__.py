"""Reading a model, in any of its forms, into a Relax module."""

from tcsched._relax.importers.load import load_model
from tcsched._relax.importers.shapes import parse_shapes

__all__ = ["load_model", "parse_shapes"]
