import pytest

from tests.lint.workspace import Workspace


@pytest.fixture
def workspace(tmp_path, monkeypatch, capsys):
    """An empty project, which is the current folder."""
    root = tmp_path.resolve() / "project"
    (root / ".git").mkdir(parents=True)
    monkeypatch.chdir(root)
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    return Workspace(root, capsys)
