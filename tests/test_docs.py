"""The examples in the README and the manual run, and the manual covers the public names."""

import doctest
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import liesel_dfd as dfd

ROOT = Path(__file__).parents[1]
README, INDEX = ROOT / "README.md", ROOT / "docs" / "index.md"


def blocks(page, language):
    """The page's fenced blocks, padded so that tracebacks give the page's own line numbers."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in found]


def execute(page, namespace):
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)
    for block in blocks(page, "pycon"):
        session = doctest.DocTestParser().get_doctest(block, namespace, page.name, str(page), 0)
        assert doctest.DocTestRunner().run(session, clear_globs=False).failed == 0
        namespace.update(session.globs)


PAGES = [README, *sorted(INDEX.parent.glob("*.md"))]
WITH_EXAMPLES = [page for page in PAGES if blocks(page, "python") or blocks(page, "pycon")]


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    if page not in (README, INDEX):
        # The index lists the imports that the other pages assume.
        execute(INDEX, namespace)
    execute(page, namespace)
    plt.close("all")


def test_the_api_page_lists_every_public_name():
    text = INDEX.with_name("api.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^   (\w+)$", text, re.MULTILINE)) == sorted(dfd.__all__)
