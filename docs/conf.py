"""Sphinx configuration. Build the site with `sphinx-build docs site`."""

import re
from importlib.metadata import version as get_version

project = "svmqp"
release = get_version("svmqp")
html_theme = "furo"
html_show_copyright = False
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]

default_role = "code"
# Docstrings quote string values, which must stay valid Python.
smartquotes = False
myst_heading_anchors = 4
numpydoc_show_class_members = False
autodoc_default_options = {"members": True}
autodoc_typehints = "none"
templates_path = ["templates"]
exclude_patterns = ["templates"]
# The pages mark some examples as `csv` or `output`, for which Pygments has no lexer.
suppress_warnings = ["misc.highlighting_failure"]


def skip_scikit_learn_members(app, object_type, name, member, skip, options):
    """Omit inherited scikit-learn members, whose docstrings link into scikit-learn's own site."""
    function = member.fget if isinstance(member, property) else member
    return skip or (getattr(function, "__module__", None) or "").startswith("sklearn.")


def replace_repository_links(app, document_name, source):
    """Show a link to a file outside docs/ as its path, because the site does not contain that file."""
    source[0] = re.sub(r"\[([^]]+)\]\(\.\./([^)]+)\)", r"\1 (`\2`)", source[0])


def setup(app):
    app.connect("autodoc-skip-member", skip_scikit_learn_members)
    app.connect("source-read", replace_repository_links)
