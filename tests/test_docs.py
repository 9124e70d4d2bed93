"""Every Python block of the documentation runs. A page is one script, in a folder of its own."""

import re
import socket
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# (\w+)\.py\n")  # a block that starts so is also saved as that file
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text("utf-8"))
]


def no_network(*arguments, **options):
    pytest.fail("An example in the documentation tried to use the network.")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    text, script = page.read_text("utf-8"), types.ModuleType("documentation")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, script.__name__, script)
    monkeypatch.setattr(socket, "getaddrinfo", no_network)
    monkeypatch.setattr(socket.socket, "connect", no_network)
    for block in BLOCK.finditer(text):
        if named := FILE_NAME.match(block[1]):
            Path(f"{named[1]}.py").write_text(block[1], "utf-8")
            sys.modules.pop(named[1], None)
            request.addfinalizer(lambda name=named[1]: sys.modules.pop(name, None))
        # The blank lines make a traceback's line numbers those of the page.
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], str(page), "exec"), vars(script))


def test_the_guide_lists_every_check():
    from rpe_jax.testing.checker import CHECKS

    guide = (ROOT / "docs/custom-encodings.md").read_text("utf-8")
    assert [name for name in CHECKS if f"`{name}`" not in guide] == []
