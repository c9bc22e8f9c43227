"""Reads the pages of the manual."""

import re
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"


def find_in_page(page, pattern):
    return re.findall(pattern, page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def read_code_blocks(page, language):
    return find_in_page(page, rf"^```{language}\n(.*?)^```")
