import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_vmapguard import catalog
from pytest_vmapguard.catalog import data_files

KEYS = st.text("ab._ ", min_size=1, max_size=4)
ROWS = st.dictionaries(KEYS, st.sampled_from(["rule", "falls-back", "a b; c"]), max_size=8)


@settings(derandomize=True, database=None, max_examples=60, deadline=None)
@given(st.lists(ROWS, min_size=1, max_size=4), KEYS)
def test_each_version_reads_back_as_it_was_written(history, key):
    by_version = {f"2.{minor}": rows for minor, rows in enumerate(history, 8)}
    read = data_files.VersionedTable(data_files.render(by_version))
    for version, rows in by_version.items():
        assert read.rows(version) == rows
        assert read.get(key, version) == rows.get(key)
        assert read.rows(version, prefix=key) == {k: row for k, row in rows.items() if k.startswith(key)}
    assert read.all_keys() == {key for rows in history for key in rows}


def test_a_version_adds_lines_only_for_what_changed():
    text = data_files.render({"2.9": {"a": "x", "b": "x", "c": "x"}, "2.10": {"a": "x", "b": "y"}})
    assert text.splitlines() == [
        "torch 2.9 2.10",
        "a\t2.9\tx",
        "b\t2.9\tx",
        "b\t2.10\ty",
        "c\t2.9\tx",
        "c\t2.10\t-",
    ]


def test_both_tables_have_the_required_versions():
    versions = data_files.read(data_files.OPS).versions
    assert data_files.read(data_files.SPELLINGS).versions == versions
    assert {"2.6", "2.9", "2.13", "2.14", "2.15", "2.16"} <= set(versions)


@pytest.mark.parametrize("version", data_files.read(data_files.OPS).versions)
def test_every_row_decodes_to_what_encodes_it(version):
    data = catalog.Catalog(version)
    rows = {key: row for name in data.spelling_names() for key, row in data.spelling(name).encode().items()}
    assert rows == data_files.read(data_files.SPELLINGS).rows(version)
    assert {name: data.op(name).encode() for name in data.op_names()} == data_files.read(data_files.OPS).rows(
        version
    )
