"""Sphinx's settings.

The source folder is the repository's root, so that the notebooks are part of the manual.
"""

from importlib.metadata import version as installed_version

project = "idaes-estim"
release = installed_version(project)
author = "the idaes-estim developers"
copyright = f"2026, {author}"

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["docs/**", "examples/*.ipynb", "CHANGELOG.md"]
html_theme = "sphinx_book_theme"

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
default_role = "code"
