import pytest

from autoselect.backends.targets import a3


@pytest.fixture(autouse=True)
def in_a_folder_with_no_compiler(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(a3, "is_installed", lambda: False)
