"""The manual's examples run, and what it names exists."""

import re
from pathlib import Path

import pytest

from pytest_vmapguard.common import config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
    )


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda p: p.name
    )


@pages_with("python")
def test_python_examples_run(suite, page):
    for number, code in enumerate(blocks(page, "python")):
        if re.search(r"^\s*def test_", code, re.MULTILINE):
            suite.write(f"test_block_{number}.py", code)
        else:
            suite.write(f"script_{number}.py", code)
            runner = (
                f"import runpy\ndef test_script(): runpy.run_path('script_{number}.py', run_name='__main__')"
            )
            suite.write(f"test_block_{number}.py", runner)
    # In another process, since examples register ops and lasting repairs.
    result = suite.spawn("--strict-markers")
    assert result.ret == 0, result.text


@pages_with("toml")
def test_config_examples_are_accepted(suite, page, capsys):
    from pytest_vmapguard.cli import main

    suite.write("test_it.py", "def test_nothing(): pass")
    for settings in blocks(page, "toml"):
        suite.write("pyproject.toml", settings)
        result = suite.run("--vmapguard=off", "--vmapguard-devices=cpu")
        assert result.ret == 0, result.text
        assert main(["lint", "--no-cache"]) == 0, capsys.readouterr()


def test_configuration_page_has_every_option_and_key(suite):
    page = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")
    options = set(re.findall(r"--vmapguard[\w-]*", suite.run("--help").text))
    assert len(options) > 10
    assert set(re.findall(r"--vmapguard[\w-]*", page)) == options
    assert [key for key in config.KEYS if f"`{key}`" not in page] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = [target for target in re.findall(r"\]\(([^)#]+)", prose) if "://" not in target]
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_examples_show_their_fallbacks_at_their_lines(suite):
    result = suite.spawn(
        str(ROOT / "examples"), "--vmapguard=warn", "--vmapguard-trace", "-pno:cacheprovider"
    )
    assert result.ret == 0, result.text
    shown = re.findall(
        r"^ +[\d.]+ m?s  (\S+ at examples/\S+)$", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE
    )
    assert len(shown) >= 2
    assert [place for place in shown if place not in result.text] == []
