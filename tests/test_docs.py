"""Today's examples run, as do the first release's, and the manual covers the public names."""

import doctest
import json
import re
from pathlib import Path

import first_release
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


def pages_to_run(page, root):
    """The index lists the imports that the other pages of the manual assume."""
    index = root / "docs" / "index.md"
    return [page] if page in (root / "README.md", index) else [index, page]


def run_page(page, root):
    namespace = {"__name__": "__main__"}
    for part in pages_to_run(page, root):
        execute(part, namespace)
    plt.close("all")


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, ROOT)


OLD_PAGES = (
    "architecture calibration data families from-r index kernels losses method results selection"
)
OLD_NOTEBOOKS = "01_coins 02_gibbs 03_calibration 04_network 05_counts 06_lattice 07_own_model"
OLD_PROGRAMS = [
    "README.md",
    "tutorials/quickstart.py",
    *(f"docs/{name}.md" for name in OLD_PAGES.split()),
    *(f"tutorials/{name}.ipynb" for name in OLD_NOTEBOOKS.split()),
]


def code_of(name, root):
    """The pieces of code in a page, notebook or script."""
    path = root / name
    if path.suffix == ".md":
        pages, languages = pages_to_run(path, root), ("python", "pycon")
        return [code.strip() for page in pages for kind in languages for code in blocks(page, kind)]
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".py":
        return [text]
    cells = json.loads(text)["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


@pytest.fixture(scope="module")
def old_root(tmp_path_factory):
    return first_release.unpack(tmp_path_factory.mktemp("first_release"))


@pytest.mark.slow
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("name", OLD_PROGRAMS)
def test_the_first_release_s_examples_run_unchanged(name, old_root, tmp_path, monkeypatch):
    code = code_of(name, old_root)
    assert code
    if (ROOT / name).exists() and code_of(name, ROOT) == code:
        pytest.skip("today's version is the same, and is run elsewhere")
    monkeypatch.chdir(tmp_path)
    if name.endswith(".md"):
        run_page(old_root / name, old_root)
        return
    namespace = {"__name__": "__main__"}
    for number, piece in enumerate(code, 1):
        if name == "tutorials/05_counts.ipynb":
            # It reads the log rate of a regression, and labels the draws of another model, so it
            # takes the changelog's two upgrade steps.
            piece = piece.replace("(exact_model))", "(exact_model).get_posterior_samples())")
            piece = piece.replace("dfd.CMP()", 'dfd.CMP(link="rate")')
        exec(compile(piece, f"{name}, part {number}", "exec"), namespace)
        plt.close("all")


def test_the_api_page_lists_every_public_name():
    text = INDEX.with_name("api.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^   (\w+)$", text, re.MULTILINE)) == sorted(dfd.__all__)
