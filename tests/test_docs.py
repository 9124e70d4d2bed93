"""Every Python block of the documentation runs. A page is one script, in a folder of its own.

`python -m tests.manual` runs the shell blocks.
"""

import re
import socket
import sys
import types
from pathlib import Path
from unittest import mock

import pytest

from rpe_jax.data import formats
from rpe_jax.nn.token_mixers import TOKEN_MIXERS
from rpe_jax.tasks import TASKS
from tests import api_reference
from tests.manual_files import FILE_NAME, PAGES, ROOT, blocks, write_stand_ins


def no_network(*arguments, **options):
    pytest.fail("An example in the documentation tried to use the network.")


@pytest.fixture
def restored_tables(monkeypatch):
    """Undo what the examples add."""
    monkeypatch.setattr(formats, "FORMATS", formats.FORMATS)
    with mock.patch.dict(TASKS), mock.patch.dict(TOKEN_MIXERS):
        yield


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile", "restored_tables")
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p.read_text("utf-8"), "python")], ids=lambda p: p.name)
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    text, script = page.read_text("utf-8"), types.ModuleType("documentation")
    write_stand_ins(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, script.__name__, script)
    monkeypatch.setattr(socket, "getaddrinfo", no_network)
    monkeypatch.setattr(socket.socket, "connect", no_network)
    for block in blocks(text, "python"):
        if named := FILE_NAME.match(block[1]):
            (file := Path(named[1])).write_text(block[1], "utf-8")
            sys.modules.pop(file.stem, None)
            request.addfinalizer(lambda name=file.stem: sys.modules.pop(name, None))
        # The blank lines make a traceback's line numbers those of the page.
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], str(page), "exec"), vars(script))


def test_the_guide_lists_every_check():
    from rpe_jax.testing.checker import CHECKS

    guide = (ROOT / "docs/custom-encodings.md").read_text("utf-8")
    assert [name for name in CHECKS if f"`{name}`" not in guide] == []


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text("utf-8") == api_reference.page(), "Run python -m tests.api_reference"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text("utf-8"))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8")) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor
