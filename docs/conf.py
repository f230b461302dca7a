"""Sphinx settings. The build runs no notebook and needs no network."""

import re
from importlib.metadata import version as installed_version

project = "liesel_dfd"
release = version = installed_version("liesel-dfd")

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "**/.ipynb_checkpoints"]
templates_path = ["_templates"]

html_theme = "sphinx_book_theme"
html_title = project
html_show_copyright = False
html_theme_options = {"footer_content_items": [], "navbar_persistent": []}
html_static_path = ["_static"]
html_css_files = ["manual.css"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"
nb_merge_streams = True

# `name` in a docstring is a link if it is a public name, and code otherwise.
default_role = "py:obj"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
napoleon_use_ivar = True
napoleon_attr_annotations = False
# These sections are prose, which Napoleon would read as a list of types.
napoleon_custom_sections = ["Returns"]
# The other methods of the public classes are the interface between the package's layers.
autosummary_context = {
    "public_members": {
        "Calibration": "estimate, std_error, covariance, temperatures, temperature, table",
        "Estimate": "position, value",
        "Accepts": "shared, each_row, required",
        "Family": "kind, accepts, priors",
        "Ising": "to_spins, from_spins",
        "LossNode": "temperature",
        "PredictiveCheck": "passed",
    }
}


def without_private_arguments(app, what, name, obj, options, signature, returns):
    return signature and re.sub(r", _\w+=[^,)]*", "", signature), returns


def setup(app):
    app.connect("autodoc-process-signature", without_private_arguments)
