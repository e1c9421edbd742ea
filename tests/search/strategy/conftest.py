import pytest

from tcsched._search.log import read


@pytest.fixture(autouse=True)
def shipped(tmp_path, monkeypatch):
    """A folder that stands for the shipped logs, empty until a test fills it."""
    (tmp_path / "shipped").mkdir()
    monkeypatch.setattr(read, "SHIPPED_LOGS", tmp_path / "shipped")
    return tmp_path / "shipped"
