"""Sphinx's settings. The checkout is the source folder, so links are the same as on GitHub."""

project = "wholebatch"
root_doc = "docs/index"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs/*.md", "docs/*.rst"]
exclude_patterns = [".*", "build", "dist"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_heading_anchors = 4
default_role = "code"  # Docstrings put names in single backquotes.
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False

html_theme = "furo"
html_title = project
html_show_copyright = False
