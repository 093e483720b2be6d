"""The table of compilers, and what reading ELF files may cost a build."""

import subprocess
import sys

import pytest
from support import ROOT

from edgectl._internal.build import bundle, chain
from edgectl._internal.build.compilers import c, table
from edgectl._internal.build.compilers.interface import Compiled, Compiler
from edgectl._internal.errors import Mistake

STAGE = """#include <fwp.h>
extern const int answer;
static void on_message(struct fwp_msg *msg) { fwp_reply(msg, &answer, sizeof answer); }
FWP_STAGE(.on_message = on_message);
"""


def chain_with(folder, source):
    (folder / "a.c").write_text(STAGE)
    (folder / source).write_text("42")
    stages = f"[{{use: udp}}, {{source: [a.c, {source}]}}]"
    text = f"name: a\nlisten: udp/7000\nisolation: process\nstages: {stages}\n"
    (folder / "chain.yaml").write_text(text)
    return chain.load(folder)


@pytest.mark.parametrize("source", ["b.s", "b.S", "b.zig", "b.proto", "b.hpp"])
def test_a_stages_source_takes_only_some_kinds_of_file(tmp_path, source):
    with pytest.raises(Mistake, match="is not a kind of file"):
        chain_with(tmp_path, source)


def test_a_row_in_the_table_is_all_that_a_language_needs(tmp_path, monkeypatch):
    def compile_number(target, source):
        number = int((source.folder / source.path).read_text())
        return Compiled([c.compile_text(target, f"const int answer = {number};")])

    compiler = Compiler("number", compile_tenant=compile_number, stage_key="source")
    monkeypatch.setitem(table.COMPILERS, ".number", compiler)
    assert bundle.seal(chain_with(tmp_path, "b.number")).content


def test_a_cached_build_imports_neither_pyelftools_nor_jinja2():
    path = ROOT / "chains/counter.yaml"
    bundle.seal(chain.load(path))
    program = (
        "import pathlib, sys\n"
        "from edgectl._internal.build import bundle, chain\n"
        "bundle.seal(chain.load(pathlib.Path(sys.argv[1])))\n"
        "assert not {'elftools', 'jinja2'} & sys.modules.keys()\n"
    )
    subprocess.run([sys.executable, "-Pc", program, path], check=True)
