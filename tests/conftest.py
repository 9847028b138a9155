import gc

import pytest
from hypothesis import settings

# The libraries under test leave millions of objects, which every full collection would walk.
gc.set_threshold(100_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    from producers import Shelf

    return Shelf(tmp_path_factory.mktemp("models"))


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)  # It would fold the reports' sentences.
    monkeypatch.setenv("SAMEBITS_DEBUG", "1")  # An exception in diagnosis is not passed over.
