"""The commands with a program that really runs: `init`'s starters, Node, `--watch` and `deploy`."""

import json
import shutil
import socket
import subprocess
import sys
from http.client import HTTPConnection

import pytest
from container_images import Layout, busybox_layer, entry, link, tar
from hosts import cli
from program_bundles import Built, refusal, write_chain, write_files
from support import ON_ARM, console, eventually, need, tool
from test_watch import await_ready

from edgectl._internal.bench import servers, traffic
from edgectl._internal.places import TEMPLATES

SMALL_POOL = {"pool": {"warm": 2}}


@pytest.fixture(autouse=True)
def _on_x86_64():
    need(not ON_ARM, "programs need x86-64", obtainable=False)


def get(sock, path="/"):
    connection = HTTPConnection("localhost")
    connection.sock = sock
    connection.request("GET", path)
    return connection.getresponse().read().decode()


@pytest.fixture
def python_app(tmp_path):
    cli("init", app := tmp_path / "test", "--lang", "python")
    with (app / "chain.yaml").open("a") as file:
        file.write("pool: {warm: 2}\n")
    return app


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("language", "program"), [("python", "python3"), ("node",) * 2, ("go",) * 2]
)
def test_a_starter_passes_its_own_test(tmp_path, language, program):
    need(shutil.which(program), f"{program} is not installed")
    said = cli("init", app := tmp_path / "my.app", "--lang", language)
    assert f"edgectl run {app}" in said
    assert "ok: default/my.app" in cli("check", app)
    command = [sys.executable, "-m", "pytest", "-q", app]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert "1 passed" in done.stdout, done.stdout


def test_init_names_a_missing_interpreter(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "`node` is not on PATH" in cli("init", tmp_path / "app", "--lang", "node", status=1)
    assert not (tmp_path / "app").exists()


def test_a_build_starts_the_program_and_shows_why_that_fails(python_app):
    assert "SNAPSHOT" in cli("build", python_app)
    edit(python_app / "app.py", "import random", "import no_such_module")
    said = cli("build", python_app, status=1)
    assert "No module named 'no_such_module'" in said


def test_bench_sends_a_program_http_requests(python_app):
    manifest = servers.describe(python_app)
    assert traffic.for_chain(manifest, traffic.Choices()).payload.startswith(b"GET / HTTP/1.1")
    assert traffic.for_chain(manifest, traffic.Choices(payload=b"PING")).payload == b"PING"


def test_watch_follows_the_app_s_files(python_app, serve):
    host = serve(python_app, isolation="process", workers=1, options=["--watch"])
    edit(
        python_app / "app.py", 'f"hello, your number is {random.random()}\\n"', 'open("a/b").read()'
    )
    eventually(lambda: "the version before still serves" in console(host))
    assert get(host.connect()).startswith("hello")
    for word in ("one", "two"):
        write_files(python_app, {"a/b": word})
        await_ready(host)
        assert get(host.connect()) == word
    assert console(host).count("Seed it again on SIGCONT") == 1


def test_a_deploy_sends_the_edit_and_gives_the_secret(python_app, node):
    edit(python_app / "chain.yaml", "    env:\n", "    env:\n      WORD: {secret: word}\n")
    edit(python_app / "app.py", "hello,", "{os.environ['WORD']} {os.listdir()},")
    edit(python_app / "app.py", "import random", "import os, random")
    write_files(python_app, {"word.txt": "sesame"})
    options = ["--secret", f"word={python_app}/word.txt", "--watch", "0"]
    node.cli("deploy", python_app, *options)
    edit(python_app / "app.py", "your number", "the number")
    node.cli("deploy", python_app, *options)
    assert " KiB of " in cli.said
    answer = get(node.socket(8000, socket.SOCK_STREAM))
    assert answer.startswith("sesame [")
    assert "the number" in answer
    assert "word.txt" not in answer
    assert "default/test" in node.cli("status")


# Each of the main thread and the workers draws from every function that has a buffer in Node.
RANDOM_SERVER = """
import { randomInt, randomUUID, webcrypto } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { promisify } from "node:util";
import { isMainThread, parentPort, Worker } from "node:worker_threads";

const required = createRequire(import.meta.url)("crypto");
const draw = async () => [
  randomUUID(), randomUUID({}), required.randomUUID(), webcrypto.randomUUID(),
  randomInt(2 ** 47), required.randomInt(-(2 ** 46), 2 ** 46), await promisify(randomInt)(2 ** 47),
];
if (isMainThread) {
  const options = [{}, { env: {} }, { execArgv: [] }];
  const workers = options.map((it) => new Worker(new URL(import.meta.url), it));
  createServer(async (_, response) => {
    const values = await draw();
    for (const worker of workers) {
      worker.postMessage(0);
      values.push(...(await once(worker, "message"))[0]);
    }
    response.end(JSON.stringify({ values, title: process.title }));
  }).listen(80);
} else {
  parentPort.on("message", async () => parentPort.postMessage(await draw()));
}
"""
ENTRYPOINT = b"#!/bin/sh\nexport NODE_OPTIONS=--title=mine\nexec /opt/renamed /app/server.mjs\n"


def node_path():
    need(shutil.which("node"), "node is not installed")
    return tool("node", "-p", "process.execPath").strip()


@pytest.fixture
def node_chain(tmp_path):
    app = write_files(tmp_path / "app", {"server.mjs": RANDOM_SERVER})
    keys = {"program": [node_path(), "server.mjs"], "files": {"/app": "."}}
    return lambda **more: write_chain(app, SMALL_POOL, **(keys | more))


@pytest.mark.parametrize("started_by", ["chain.yaml", "an image's entrypoint"])
def test_node_s_buffers_of_random_bytes_are_not_shared(node_chain, serve, tmp_path, started_by):
    app = node_chain(env={"NODE_OPTIONS": "--title=mine"}, warm_up="/")
    if started_by != "chain.yaml":
        built = Built(app)
        node = node_path()
        entries = [
            entry("opt/renamed" if path == node else path, it.data)
            if it.place
            else link(path, it.data.decode())
            for path, it in built.nodes.items()
            if it.data is not None and not path.startswith("/.edgectl")
        ]
        layers = [tar(*entries, entry("start", ENTRYPOINT)), busybox_layer()]
        layout = Layout(tmp_path / "image")
        layout.tag("v1", layout.image(layers, bytes, Entrypoint=["/start"]))
        write_chain(app, SMALL_POOL, image="../image", warm_up="/")
    host = serve(app, isolation="process", workers=1)
    answers = [json.loads(get(host.connect())) for _ in range(3)]
    values = [value for answer in answers for value in answer["values"]]
    assert len(set(values)) == len(values) == 3 * 4 * 7
    assert {answer["title"] for answer in answers} == {"mine"}


def test_node_s_replaced_functions_behave_as_its_own(node_chain):
    script = """
    const crypto = require("crypto");
    const outcome = (call) => { try { return typeof call(); } catch ({ code }) { return code; } };
    const values = [undefined, null, -1, 0, 3, 1.5, 2 ** 48, "1", {}, () => {}];
    const outcomes = values.flatMap((a) => [
      outcome(() => crypto.randomUUID(a)),
      ...values.flatMap((b) => values.map((c) => outcome(() => crypto.randomInt(a, b, c)))),
    ]);
    const seen = new Set(Array.from({ length: 500 }, () => crypto.randomInt(-2, 3)));
    console.log(outcomes.join(), [...seen].sort().join(), crypto.randomInt.name);
    """
    own = tool("node", "-e", script)
    assert tool("node", "--require", TEMPLATES / "programs/node.cjs", "-e", script) == own
    secret = {"NODE_OPTIONS": {"secret": "options"}}
    assert "NODE_OPTIONS cannot be a secret" in refusal(node_chain(env=secret))
