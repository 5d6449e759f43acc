"""Every link in a page, and every mention of a page in the source, leads somewhere. Nothing here uses the network."""

import re
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.markdown import ROOT, anchors, links

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md"), *(ROOT / "tests" / "data").glob("*/README.md")])
PACKAGES = ("rollbus", "schemas", "bus", "router", "producers", "consumers", "deploy")

anchors_of = cache(anchors)


def fault_of_link(page, link):
    """What is wrong with a link on `page`, or None."""
    url = urlsplit(link)
    if url.scheme or url.netloc:
        return fault_of_external_link(url)
    if url.path.startswith("/"):
        return "an absolute path"
    target = page.parent / unquote(url.path) if url.path else page
    if not target.exists():
        return "no such file"
    if url.fragment and (target.suffix != ".md" or unquote(url.fragment) not in anchors_of(target)):
        return "no such heading"
    return None


def fault_of_external_link(url):
    if url.scheme not in ("http", "https"):
        return "no web address"
    if not re.fullmatch(r"([a-z0-9-]+\.)+[a-z]{2,}", url.netloc):
        return "no public host name"
    if url.netloc == "arxiv.org" and not re.fullmatch(r"/abs/\d{2}(0[1-9]|1[0-2])\.\d{4,5}(v\d+)?", url.path):
        return "no abstract page of arXiv"
    return None


def broken_links(page):
    return {link: fault for link in links(page) if (fault := fault_of_link(page, link))}


def source_files():
    files = [file for folder in (*PACKAGES, "examples", "benchmarks", "scripts") for file in (ROOT / folder).rglob("*")]
    files += [ROOT / "Makefile", ROOT / "pyproject.toml"]
    return [file for file in files if file.is_file() and file.suffix != ".pyc"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_and_example_that_a_page_names_exists(page):
    examples = re.findall(r"\bexamples/[\w/]+\.\w+", page.read_text())

    assert broken_links(page) == {}
    assert [path for path in examples if not (ROOT / path).exists()] == []


def test_every_page_and_heading_that_the_source_and_the_examples_name_exists():
    mentions = {
        (str(file.relative_to(ROOT)), mention)
        for file in source_files()
        for mention in re.findall(r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text(errors="replace"))
    }

    assert len(mentions) > 5
    assert sorted((file, link) for file, link in mentions if fault_of_link(ROOT / "README.md", link)) == []


def test_the_readme_links_to_every_page_and_some_page_shows_every_picture():
    from_readme = {urlsplit(link).path for link in links(ROOT / "README.md")}
    from_any_page = {(page.parent / urlsplit(link).path).resolve() for page in PAGES for link in links(page)}

    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"docs/{page.name}" not in from_readme] == []
    assert [file.name for file in (ROOT / "docs").rglob("*.png") if file.resolve() not in from_any_page] == []


def test_each_kind_of_broken_link_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# The `top_p` key, again\n\n## Twice\n\n## Twice\n\n```sh\n# comment\n```\n")
    good = ["#here", "other.md#the-top_p-key-again", "other.md#twice-1", "https://arxiv.org/abs/2402.03300"]
    bad = {
        "missing.md": "no such file",
        "/other.md": "an absolute path",
        "#twice": "no such heading",
        "other.md#twice-2": "no such heading",
        "other.md#comment": "no such heading",
        "htps://example.org": "no web address",
        "https:/example.org": "no public host name",
        "https://arxiv.org/abs/2413.03300": "no abstract page of arXiv",
    }
    rows = "".join(f"| [text]({link}) |\n" for link in [*good, *bad])
    (tmp_path / "page.md").write_text(f"# Here\n\n![a picture](missing.png) `[code](no.md)`\n\n| A |\n|---|\n{rows}")

    assert broken_links(tmp_path / "page.md") == bad | {"missing.png": "no such file"}
