"""Sphinx's settings for `make docs`.

The pages are plain Markdown, to be read in the repository too, and the README is the front page.
What only a site needs is added here, as each page is read.
"""

import re
from importlib import metadata
from pathlib import Path

from docutils.nodes import document
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx

project = "unibus"
release = metadata.version("unibus")
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**.md", "examples/*/README.md"]
exclude_patterns = [".*", "build"]  # Saves a walk through the virtual environments.

extensions = ["myst_parser", "sphinx.ext.autodoc"]
myst_heading_anchors = 4

default_role = "code"  # Docstrings mark code as Markdown does.
add_module_names = False
autodoc_mock_imports = ["django"]
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
python_maximum_signature_line_length = 80
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"unibus {release}"
html_static_path = ["static"]
html_css_files = ["manual.css"]
html_extra_path = ["index.html"]
html_copy_source = False
html_show_copyright = False

_LINK = re.compile(r"\[([^\[\]]+)\]\(([\w./-]+)\)")


def adapt(app: Sphinx, name: str, source: list[str]) -> None:
    folder = Path(app.srcdir, name).parent

    def to_readme(link: re.Match[str]) -> str:
        """A link to a folder shows its README, as in the repository. With none, it is just text."""
        label, target = link.groups()
        if (folder / target / "README.md").exists():
            return f"[{label}]({Path(target, 'README.md')})"
        return label if (folder / target).is_dir() else link[0]

    text = _LINK.sub(to_readme, source[0])
    text = re.sub(r"<!-- api\n(.*?)-->", r"```{eval-rst}\n\1```", text, flags=re.S)
    source[0] = text + navigation(text) if name == root_doc else text


def navigation(readme: str) -> str:
    """The side bar: a section for each table under "Documentation", and then the examples."""
    tables = re.findall(r"^\| ([^|]+) \| Covers \|\n((?:\|.*\n)+)", readme, re.M)
    sections = {caption: re.findall(r"\]\(([\w/-]+)\.md\)", rows) for caption, rows in tables} | {
        "Examples": ["examples/*/README"]
    }
    return "".join(
        f"\n```{{toctree}}\n:hidden:\n:glob:\n:caption: {caption}\n\n"
        + "\n".join(pages)
        + "\n```\n"
        for caption, pages in sections.items()
    )


def unlink_type(app: Sphinx, page: document) -> None:
    """Sphinx would take the `type` of an annotation for an attribute, such as `Message.type`."""
    for reference in page.findall(pending_xref):
        if reference["reftarget"] == "type":
            reference["reftarget"] = "builtins.type"


def setup(app: Sphinx) -> None:
    app.connect("doctree-read", unlink_type)
    app.connect("source-read", adapt)
