"""Runs the commands in the docs, and checks those that cannot be run, and the links.

Each page in RUN gets a shell, a network and a copy of chains/. Its blocks are taken in order:

- `sh` is run, and must succeed unless a line's comment says that it fails. `sh manual` is not run,
  and neither is a command that installs the project or runs this suite.
- If its last line serves, that goes on in the background once `ready`. The next such line stops
  an `edgectl run`.
- `text` has lines that must then be printed, by either, in that order. `...` is any text.
- Any other block whose first line is a comment with a path is saved there.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import click
import pytest
from support import ROOT, TIMEOUT, copy_examples, need

from edgectl._internal import places
from edgectl._internal.cli import main

PAGES = [str(it.relative_to(ROOT)) for it in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])]
RUN = [
    "tutorial",
    "programs",
    "web-front",
    "keys",
    "stages",
    "cpp",
    "rust",
    "debugging",
    "built-in-stages",
    "commands",
    "deploying",
    "middleboxes",
    "game-rooms",
    "calls",
]

FENCE = re.compile(r"^```(.*)\n((?s:.*?))^```$", re.MULTILINE)
INSTALLS = re.compile(r"(python3 -m venv|\S*pip install|ci/test\b).*?( && |$)", re.MULTILINE)
FAILS = re.compile(r"^(.*?) +# (fails|no answer).*", re.MULTILINE)
CALL = re.compile(r"""(?:(?<![\w/])(?<!-u )|bin/)edgectl ((?:'.*?'|".*?"|[^|&;>)#])*)""")
# When its first process ends, so does all that a page started.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


class Terminal(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.log, self.seen = folder / "terminal.log", 0
        env = {name: it for name, it in os.environ.items() if not name.lower().endswith("_proxy")}
        env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}:/usr/sbin"
        self.shell = self.enter_context(
            subprocess.Popen(
                [*UNSHARE, "bash"],
                stdin=subprocess.PIPE,
                stdout=self.enter_context(self.log.open("ab")),
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=env | {"EDGECTL_HOME": str(folder / "home")},
                text=True,
            )
        )
        self.callback(self.shell.kill)
        self.run("""set -e; trap 'echo "failed: $BASH_COMMAND"' ERR""")
        self.run("ip link set lo up; mount -t tmpfs none /run")
        self.run('curl() { command curl --no-progress-meter --max-time 60 "$@"; }')

    def expect(self, pattern):
        """Waits until the last block's output has it."""
        deadline = time.monotonic() + 24 * TIMEOUT
        while not re.search(pattern, said := self.log.read_text()[self.seen :], re.MULTILINE):
            is_going = self.shell.poll() is None and time.monotonic() < deadline
            assert is_going, f"no {pattern!r} in:\n{said}"
            time.sleep(0.02)

    def run(self, script):
        self.seen = len(self.log.read_text())
        print(f"{{ {script}\n}} </dev/null; echo '(done)'", file=self.shell.stdin, flush=True)
        self.expect(r"\(done\)$")

    def type(self, block):
        block = FAILS.sub(r"if \1; then false; fi", INSTALLS.sub("", block))
        before, _, last = block.rstrip().rpartition("\n")
        if not (serves := re.search(r"edgectl (run|serve)\b[^#]*", last)):
            return self.run(f":\n{block}")
        self.run(f'[[ -z $run ]] || {{ kill "$run"; wait "$run"; run=; }}\n{before}')
        self.run(f"{last[: serves.end()]} & {serves[1]}=$!")
        self.expect("^ready")


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{it}.md" for it in RUN)])
def test_a_page_does_what_it_says(page, tmp_path):
    for program in ("unshare", "curl", "ip", "ping", "openssl"):
        need(shutil.which(program, path=f"{os.defpath}:/usr/sbin"), f"{program} is not installed")
    need(not subprocess.run([*UNSHARE, "true"]).returncode, "this user cannot make namespaces")
    copy_examples(tmp_path / "chains")
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "home").mkdir()
    places.cache().mkdir(parents=True, exist_ok=True)
    (tmp_path / "home/cache").symlink_to(places.cache())
    blocks = FENCE.findall((ROOT / page).read_text())
    assert "sh" in dict(blocks)
    with Terminal(tmp_path) as terminal:
        for kind, block in blocks:
            if kind == "sh":
                terminal.type(block)
            elif kind == "text":
                lines = (re.escape(it).replace(r"\.\.\.", ".*") for it in block.splitlines())
                terminal.expect("^" + "$(?s:.*?)^".join(lines) + "$")
            elif named := re.match(r"(?:#|/\*) (\w+/[\w./-]+)( \*/)?\n", block):
                (tmp_path / named[1]).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / named[1]).write_text(block)


def calls(line):
    """The arguments of each `edgectl` in a line of shell."""
    for found in CALL.finditer(line):
        if words := shlex.split(found[1].removesuffix(" 2")):
            yield words


def parse(words):
    """Raises what click would, but runs nothing."""
    context = main.make_context("edgectl", list(words))
    command, rest = main, list(words)
    while isinstance(command, click.Group):
        name, command, rest = command.resolve_command(context, rest)
        context = command.make_context(name, list(rest), parent=context)


def helps(command=main, words=()):
    yield words, command
    if isinstance(command, click.Group):
        for name in command.list_commands(None):
            yield from helps(command.get_command(None, name), (*words, name))


def test_every_command_s_help_has_an_example_of_it_that_parses():
    for words, command in helps():
        shown = command.get_help(click.Context(command, terminal_width=78))
        example = re.search(r"^  Example: (.*)\n(\n|$)", shown, re.MULTILINE)
        assert example, f"{words} has no example on one line"
        assert "...\n" not in f"{shown}\n".partition("Commands:")[2], "a summary is cut short"
        found = list(calls(example[1]))
        assert any(tuple(it[: len(words)]) == words for it in found), words
        for each in found:
            parse(each)


@pytest.mark.parametrize("page", PAGES)
def test_each_command_in_a_block_parses(page):
    for kind, block in FENCE.findall((ROOT / page).read_text()):
        for line in block.replace("\\\n", "").splitlines() if kind.startswith("sh") else []:
            for words in calls(line):
                parse(words)


@pytest.mark.parametrize("page", PAGES)
def test_each_command_and_option_in_the_prose_exists(page):
    commands = dict(helps())
    for span in re.findall(r"`edgectl ([^`]+)`", FENCE.sub("", (ROOT / page).read_text())):
        if span == "device id":  # not a command, but what caplets.md hashes
            continue
        words = ()
        for word in span.split():
            if (*words, word) in commands:
                words += (word,)
            elif isinstance(commands[words], click.Group):
                named = re.split(r"\\\|", word)
                is_argument = word[0] in "-A" or (words, word) == (("instances",), "CHAIN")
                assert is_argument or all((*words, it) in commands for it in named), span
                break
        options = commands[words].get_params(click.Context(commands[words]))
        known = {flag for it in options for flag in it.opts} | {"-h"}
        assert {*re.findall(r"(?<![\w-])--?[a-z][a-z-]*", span.partition(" | ")[0])} <= known, span


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_somewhere(page):
    path = ROOT / page
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCE.sub("", path.read_text())):
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
