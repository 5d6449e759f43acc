"""Reading a Markdown page as GitHub shows it: its links, its anchors and its code."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
TUTORIAL = ROOT / "docs" / "tutorial.md"


class CodeBlock(NamedTuple):
    language: str
    text: str
    introduction: str
    """The source of the paragraph or heading before the block."""


def links(page):
    """The target of every link and image."""
    return [
        token.attrs["href" if token.type == "link_open" else "src"]
        for token in _inline_tokens(page)
        if token.type in ("link_open", "image")
    ]


def inline_code(page):
    return [token.content for token in _inline_tokens(page) if token.type == "code_inline"]


def anchors(page):
    """The anchor of every heading. The second heading with the same words ends in `-1`."""
    tokens, seen, found = _tokens(page), Counter(), set()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(part.content for part in tokens[index + 1].children)
            anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
            seen[anchor] += 1
    return found


def code_blocks(page):
    """Every block of code. One that is only indented has no language."""
    blocks, introduction = [], ""
    for token in _tokens(page):
        if token.type == "inline":
            introduction = token.content
        elif token.type in ("fence", "code_block"):
            blocks.append(CodeBlock(token.info, token.content, introduction))
            introduction = ""
    return blocks


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def _inline_tokens(page):
    return [child for token in _tokens(page) for child in token.children or []]
