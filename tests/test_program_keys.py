"""A program in a per-key chain: its key, its calls, its early snapshot, and SIGTERM."""

import itertools
import json

import pytest
from keyed_programs import SESSION, Python, counter, evaluator, front, keyed, sealed
from program_bundles import refusal, write_chain
from program_hosts import isolation  # noqa: F401
from support import eventually

from edgectl.testing import Host

KEYS = (f"key{number}" for number in itertools.count())
READ_KEY = "[Path('/run/edgectl', it).read_text() for it in ('key-kind', 'key')]"
# What an instance does after its early snapshot depends on its key.
EARLY = """
    os.makedirs('/data', exist_ok=True); os.chdir('/data')
    shared = os.urandom(8).hex()
    key = Path('/run/edgectl/key').read_text()
    if key == 'wordy':
        os.write(1, b'a line\\n' * 1500)
        os._exit(3)
    db = sqlite3.connect('a.db', isolation_level=None, check_same_thread=False)
    db.executescript('CREATE TABLE IF NOT EXISTS starts (key)')
    db.execute('INSERT INTO starts VALUES (?)', [key])
    if key == 'slow':
        until = time.process_time() + 0.6
        while time.process_time() < until:
            pass
    elif key == 'calling':
        other = socket.create_connection(('app', 1))
        other.sendall(b'"6 * 7"\\n')
        answer = other.recv(9).decode()
    elif key == 'failing':
        raise ValueError('the last words')
    elif key == 'stuck':
        threading.Event().wait()
"""
WARMED = """
    served = []
    def on_get(path):
        served.append(path)
        if path == '/write':
            Path('/data/warm-up').touch()
"""
HANDLER = """
    def stop(*_):
        time.sleep(0.05)
        Path('/data/farewell').write_text('saved')
        {}
    signal.signal(signal.SIGTERM, stop)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("chains")


@pytest.fixture(scope="module")
def bundles(folder):
    storage = {"storage": "1MiB"}
    early = storage | {"cpu_limit": "200ms", "backends": {"app": "chain://app"}}
    endings = {
        "exit": "os._exit(0)",
        "fail": "os._exit(143)",
        "kill": "signal.signal(15, signal.SIG_DFL); os.kill(os.getpid(), 15)",
    }
    ending = f"exec({endings}[Path('/run/edgectl/key').read_text()])"
    stopping = storage | {"stop_grace": "60s"}
    warm_up = [{"path": "/read", "times": 2}, "/write", "/later"]
    plain = {"name": "plain", "listen": "tcp/7001", "instance": "per-client", "stop_grace": "1s"}
    greeting = "signal.signal(15, lambda *_: print('farewell'))"
    chains = [
        front(folder / "front", "app", "early", "wordy", "warmed", "stopping"),
        keyed(folder / "app", **evaluator()),
        keyed(folder / "early", early, **evaluator(EARLY)),
        keyed(folder / "wordy", storage, **evaluator(EARLY)),
        keyed(folder / "warmed", storage, **evaluator(WARMED, warm_up=warm_up)),
        keyed(folder / "stopping", stopping, **evaluator(HANDLER.format(ending))),
        write_chain(folder / "plain", plain | {"idle_timeout": "50ms"}, **evaluator(greeting)),
    ]
    return [sealed(path) for path in chains]


@pytest.fixture(scope="module")
def host(bundles, isolation):  # noqa: F811
    with Host(*bundles, isolation=isolation, workers=2) as host:
        yield host


def test_a_program_reads_its_key(host):
    app = Python(host, "app", "../a b é")
    assert app(READ_KEY) == ["name", "../a b é"]
    assert app("open('/run/edgectl/key', 'w')") == "EACCES"
    assert app("os.path.exists('/data')") is False

    session = Python(host, "app", "", SESSION)
    session.send(READ_KEY)
    cookie = session.line().split()[-1].decode()
    kind, key = json.loads(session.line())
    assert (kind, len(bytes.fromhex(key)), key in cookie) == ("session", 32, False)


def test_a_program_s_call_has_its_own_key(host):
    early = Python(host, "early", key := next(KEYS))
    calling = f"""
        other = socket.create_connection(('app', 80))
        other.sendall({json.dumps(READ_KEY)!r}.encode() + b'\\n')
        other.makefile().readline()
    """
    assert json.loads(early(calling)) == ["name", key]


def test_each_instance_goes_on_from_an_early_snapshot(host):
    host.wait_for_log("the snapshot was taken early")
    one, other = next(KEYS), next(KEYS)
    clients = [Python(host, "early", key) for key in (one, one, one, other)]
    for client in clients:  # all of which wait until the program listens
        client.send("key, db.execute('SELECT * FROM starts').fetchall(), shared")
    *answers, (_, _, shared) = (json.loads(client.line()) for client in clients)
    assert answers == [[one, [[one]], shared]] * 3
    assert clients[-1].anew()("db.execute('SELECT * FROM starts').fetchall()") == [[other]] * 2


def test_the_rest_of_the_start_up_may_take_long_and_call_a_backend(host):
    assert Python(host, "early", "calling")("answer") == "42\n"
    slow = Python(host, "early", "slow")
    assert slow("key") == "slow"
    slow.send("while True: pass")  # `cpu_limit` holds from now on
    assert slow.line() == b""
    host.wait_for_log("cpu_limit")


@pytest.mark.parametrize(
    ("key", "lines"),
    [
        ("failing", ["ValueError: the last words", "exited with status 1 before it was ready"]),
        ("stuck", ["the program does not listen, and waits for what will never come"]),
    ],
)
def test_a_failure_after_an_early_snapshot_is_a_crash_with_its_cause(host, key, lines):
    crashes = counter(host, "early", "crashed")
    client = Python(host, "early", key)
    assert client.line() == b""
    for line in lines:
        host.wait_for_log(line)
    eventually(lambda: counter(host, "early", "crashed") == crashes + 1)
    assert client.row()["size"] > 8000  # what it wrote before that


def test_the_cause_of_a_crash_is_an_error_that_no_flood_of_lines_hides(host):
    assert Python(host, "wordy", "wordy").line() == b""
    assert host.wait_for_log("exited with status 3 before it was ready")["level"] == "error"
    host.wait_for_log("crashed: it failed")
    assert not any("illegal instruction" in it["text"] for it in host.logs())


def test_no_warm_up_request_reaches_a_key_s_data(host):
    warmed = Python(host, "warmed", next(KEYS))
    assert warmed("served, os.listdir('/data')") == [["/read", "/read"], []]
    assert [row["size"] for row in host.instances("warmed")] == [0]


def test_the_build_says_which_snapshot_it_took(bundles, folder, edgectl):
    assert "note: the snapshot was taken early" in edgectl("build", folder / "early")
    output = edgectl("build", folder / "warmed")
    assert "note: the snapshot leaves out the `warm_up` from /write on" in output
    assert "note: the snapshot was taken with the program ready for clients" in output


@pytest.mark.parametrize("ending", ["exit", "fail", "kill"])
def test_a_program_gets_sigterm_and_time_to_save(host, ending):
    client = Python(host, "stopping", ending)
    assert client("os.listdir('/data')") == []
    client.sock.close()
    assert host.end_instance("stopping", ending)
    # The next instance gets the store once this one has exited, long before the grace is over.
    assert Python(host, "stopping", ending)("Path('/data/farewell').read_text()") == "saved"
    assert counter(host, "stopping", "crashed") == 0


def test_stop_grace_gives_any_idle_program_sigterm_and_no_more_time(host):
    host.connect(7001).close()
    host.wait_for_log("farewell")
    eventually(lambda: counter(host, "plain", "expired") == 1)


def test_stop_grace_is_refused_under_unikraft(tmp_path):
    top = {"isolation": "unikraft", "stop_grace": "1s"}
    assert "gets no SIGTERM" in refusal(write_chain(tmp_path, top, program=["/bin/sh"], port=80))
