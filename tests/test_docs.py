"""The manual's `sh` and `python` blocks run, and its links and code names resolve."""

import pkgutil
import re
from dataclasses import fields

import pytest
from support.helpers import EXAMPLE_BLOCK, REPOSITORY, run_examples

from clearcbm.models.options import FitOptions

pytestmark = pytest.mark.full


PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
# test_real_data.py runs the tutorial on a subset of wbcatt. test_default_backbone.py runs the pages that use the demo.
# integration/test_volumes.py runs the CT tutorial.
PAGES_RUN_ELSEWHERE = ("tutorial.md", "tutorial-ct.md", "README.md", "deployment.md")
EXAMPLE_PAGES = [page for page in PAGES if EXAMPLE_BLOCK.search(page.read_text())]
EXAMPLE_PAGES = [page for page in EXAMPLE_PAGES if page.name not in PAGES_RUN_ELSEWHERE]


@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, request, monkeypatch):
    if page.name == "paper.md":
        (tmp_path / "breast").symlink_to(request.getfixturevalue("real_data").absolute() / "breast")
    if page.name == "pytorch.md":
        for name in ("cases.csv", "images"):
            (tmp_path / name).symlink_to(request.getfixturevalue("image_model").table.with_name(name))
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "300")  # an example calls timm, which a huge value would overflow
    run_examples(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_code_names_in_the_methods_page_resolve():
    names = re.findall(r"`([a-z]+(?:\.\w+){2,})`", (REPOSITORY / "docs/methods.md").read_text())
    assert len(names) > 15 and all(callable(pkgutil.resolve_name(f"clearcbm.{name}")) for name in names)


def test_reference_lists_the_default_of_every_option():
    documented_defaults = dict(
        re.findall(r"^\| `--([\w-]+)` \| `(.*?)` \|", (REPOSITORY / "docs/reference.md").read_text(), re.MULTILINE)
    )
    assert documented_defaults == {option.name.replace("_", "-"): str(option.default) for option in fields(FitOptions)}
