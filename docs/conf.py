"""Sphinx's settings. It reads the whole checkout, so that the same links work in both."""

from sphinx.application import Sphinx

from gpustats import __version__

project = "gpustats"
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "numpydoc"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/*", "notebooks/README.md"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3

default_role = "literal"
autodoc_default_options = {"members": True}
autodoc_typehints = "none"
autosummary_generate = False
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"


def is_left_out(_app: Sphinx, _kind: str, name: str, member: object, *_: object) -> bool | None:
    """scikit-learn's routing methods and the fields of named tuples have text that is not ours."""
    return name.endswith("_request") or (member.__doc__ or "").startswith("Alias for field") or None


def setup(app: Sphinx) -> None:
    app.connect("autodoc-skip-member", is_left_out)
