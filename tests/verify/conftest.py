import pytest

from trt_ep.verify.reference import Reference


@pytest.fixture
def references(monkeypatch):
    """A list that grows with each run of the reference."""
    runs, run = [], Reference.run
    monkeypatch.setattr(Reference, "run", lambda *arguments: runs.append(1) or run(*arguments))
    return runs


@pytest.fixture
def warnings(caplog):
    """Gives the warnings that have been logged so far."""
    return lambda: [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
