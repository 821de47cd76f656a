"""Every `lazygraph` command that the manual shows is one that the program takes."""

import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from lazygraph.cli import app
from tests.docs.manual import PAGES, parts_of, typed_lines

COMMANDS = get_command(app).commands
START = re.compile(r"(python -m )?lazygraph (?=[a-z])")
NEEDS = {
    "train": ("matplotlib",),
    "--plot": ("matplotlib",),
    "--compile": ("nvidia",),
}


def arguments_in(lines):
    return [shlex.split(line[start.end() :], comments=True) for line in lines if (start := START.match(line))]


def shown_on(page):
    return arguments_in(line for part in parts_of(page, "fence") for line in typed_lines(part.token))


def flags_of(command):
    options = COMMANDS[command].params
    return {"--help"} | {flag for option in options for flag in option.opts + option.secondary_opts}


@pytest.mark.parametrize("page", [page for page in PAGES if shown_on(page)], ids=lambda page: page.name)
@pytest.mark.slow
def test_commands_run_in_turn(page, workspace, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    skipped = []
    for command, *arguments in shown_on(page):
        COMMANDS[command].make_context(command, list(arguments))
        needed = [name for word in (command, *arguments) for name in NEEDS.get(word, ())]
        missing = [name for name in needed if not find_spec(name)]
        skipped += missing
        if command != "bench" and not missing:  # A benchmark takes many seconds, and may name a GPU.
            result = CliRunner().invoke(app, [command, *arguments], catch_exceptions=False)
            assert result.exit_code == 0, f"lazygraph {command} {shlex.join(arguments)}\n{result.output}"
    if skipped:
        pytest.skip(f"some commands need {skipped}")
    if page.name == "train.md":
        promised = [
            span.content
            for span, heading, opens_row in parts_of(page, "code_inline")
            if opens_row and "parity" in heading
        ]
        assert "parity.png" in promised
        assert all(Path("run", name).stat().st_size for name in promised)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_flags_in_the_text_exist(page):
    for span, heading, _ in parts_of(page, "code_inline"):
        for command, *arguments in arguments_in([span.content]):
            assert {word for word in arguments if word.startswith("--")} <= flags_of(command)
        commands = re.findall(r"lazygraph (\w+)", heading)
        if commands and span.content.startswith("--"):
            assert span.content.split()[0] in set().union(*map(flags_of, commands))


def test_every_command_has_a_section():
    headings = " ".join(part.heading for page in PAGES for part in parts_of(page, "heading_open"))
    assert [command for command in COMMANDS if f"lazygraph {command}" not in headings] == []
