"""Showing result files: `summary` works out the figures, and `page` and `markdown` lay them out."""
