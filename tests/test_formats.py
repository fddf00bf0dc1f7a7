import os
import stat

import pytest

from pytest_vmapguard import config
from pytest_vmapguard.errors import InputError
from pytest_vmapguard.formats.files import read_text, write_text


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX permissions and symlinks")
def test_writing_keeps_the_mode_and_the_symlink(tmp_path):
    real, link = tmp_path / "real.json", tmp_path / "link.json"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to(real)
    write_text(link, "new")
    assert (link.is_symlink(), real.read_text(), stat.S_IMODE(real.stat().st_mode)) == (True, "new", 0o640)


def test_failed_write_names_the_file_and_leaves_no_draft(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(InputError, match=r"cannot write .*folder"):
        write_text(tmp_path / "folder", "text")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


def test_other_encoding_is_named_with_its_line(tmp_path):
    (tmp_path / "latin.toml").write_bytes("\n# café".encode("cp1252"))
    with pytest.raises(InputError, match=r"latin.toml:2: the text is not UTF-8"):
        read_text(tmp_path / "latin.toml")


def test_config_is_the_nearest_table_within_the_repository(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.vmapguard]\nstrict = true")
    package = tmp_path / "repository" / "package"
    package.mkdir(parents=True)
    (package / "pyproject.toml").write_text("[project]")
    assert config.load(package).flag("strict") is True
    (tmp_path / "repository" / ".git").mkdir()
    assert (config.load(package).flag("strict"), config.load(package).root) == (None, package)
