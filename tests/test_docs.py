"""The manual's links lead somewhere, and its reference is complete."""

import re

import pytest

from jupyter_spmd import Allocation
from jupyter_spmd.notebook.magics.classify_cell import OUR_CELL_MAGICS, OUR_LINE_MAGICS
from jupyter_spmd.options.sbatch_script.adopt import OPTIONS

from .harness.paths import CHECKOUT

MANUAL = sorted(CHECKOUT.glob("docs/*.md"))
SOURCES = [CHECKOUT / "jupyter_spmd", CHECKOUT / "tests"]
PAGES = [
    CHECKOUT / "README.md",
    CHECKOUT / "CONTRIBUTING.md",
    CHECKOUT / "tests/README.md",
    *MANUAL,
]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def first_column(heading):
    """Of the tables in a section of the reference."""
    section = (
        prose(CHECKOUT / "docs/magics.md").partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    )
    return " ".join(re.findall(r"(?m)^\| (.*?) \|", section))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_links_and_anchors_resolve(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchors(target).count(anchor) != 1)
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(MANUAL) <= {target for target, _ in links(CHECKOUT / "README.md")}


def test_the_reference_has_every_magic():
    assert set(re.findall(r"`%%?(\w+)", first_column("Magics"))) == (
        OUR_LINE_MAGICS | OUR_CELL_MAGICS
    )


def test_the_reference_has_every_option():
    assert set(OPTIONS) <= set(re.findall(r"`(\w+)`", first_column("`%allocate` options")))


def test_the_reference_has_every_method():
    public = {name for name in vars(Allocation) if not name.startswith("_")}
    assert public <= set(re.findall(r"`(\w+)", first_column("Python API")))


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_are_named_exist(page):
    files = [
        f"/{path.relative_to(CHECKOUT)}" for folder in SOURCES for path in folder.rglob("*.py")
    ]
    named = set(re.findall(r"`([\w/]+\.py)`", prose(CHECKOUT / page))) - {"hatch_build.py"}
    assert {name for name in named if not any(file.endswith(f"/{name}") for file in files)} == set()
