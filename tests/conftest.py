import os
from pathlib import Path

import pytest
from hypothesis import settings

from fedcrc.parallel import NO_CALLS_HOME

os.environ.update(NO_CALLS_HOME)  # for the tests that start Flower or Ray themselves

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FEDCRC_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the real data in ../shared/data")
    return SHARED
