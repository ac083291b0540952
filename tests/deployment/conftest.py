import re
import shlex
from pathlib import Path

import pytest

from fedcrc import Files
from tests.deployment.structured import started
from tests.organs import NUMBERED, write

GUIDE = Path(__file__).parents[2] / "docs" / "deployment.md"


@pytest.fixture(scope="session")
def guide():
    """The words of the guide's first command that matches, with the examples' values replaced."""
    lines = re.findall(r"^fedcrc (.*)$", GUIDE.read_text(encoding="utf-8"), re.MULTILINE)

    def command(pattern, replaced=None):
        words = shlex.split(next(line for line in lines if re.match(pattern, line)))
        for example, value in (replaced or {}).items():
            assert any(example in word for word in words)
            words = [word.replace(example, str(value)) for word in words]
        return words

    return command


@pytest.fixture
def start(tmp_path):
    """Adds cases, then (re)starts the site."""
    seeds = iter(range(100))

    def start(added=0, structures=NUMBERED, mask=None, **settings):
        data = Files(write(tmp_path / "data", {"north": added}, next(seeds), mask) / "north")
        settings = {"structures": structures, "share_curves": True} | settings
        return started(tmp_path / "site", data, **settings)

    return start
