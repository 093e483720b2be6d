"""Keys and certificates as OpenSSL writes them: each serves, or its error says why not."""

import base64
import datetime
import json
import random
import shlex
import socket
import ssl
import subprocess

import nginx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding
from support import tool

from edgectl._internal.cli import check
from edgectl._internal.credentials import expiry, pem
from edgectl._internal.credentials.tls_secrets import TlsSecrets
from edgectl._internal.errors import Mistake
from edgectl.testing import HostError

EC = "-algorithm EC -pkeyopt ec_paramgen_curve:"
KEYS = {
    "p256": f"{EC}P-256",
    "other": f"{EC}P-256",
    "ca": f"{EC}P-256",
    "p384": f"{EC}P-384",
    "p521": f"{EC}P-521",
    "k1": f"{EC}secp256k1",
    "twisted": f"{EC}brainpoolP256t1",
    "explicit": f"{EC}P-256 -pkeyopt ec_param_enc:explicit",
    "ed25519": "-algorithm ED25519",
    "ed448": "-algorithm ED448",
    "rsa": "-algorithm RSA",
    "rsa2304": "-algorithm RSA -pkeyopt rsa_keygen_bits:2304",
    "e3": "-algorithm RSA -pkeyopt rsa_keygen_pubexp:3",
    "primes": "-algorithm RSA -pkeyopt rsa_keygen_primes:3",
    "pss": "-algorithm RSA-PSS",
}
DERIVED = {
    "sec1.key": "ec -in p256.key",
    "bare.key": "ec -in p256.key -no_public",
    "keytool.key": "pkcs8 -topk8 -nocrypt -in bare.key",
    "bare384.key": "ec -in p384.key -no_public",
    "compressed.key": "ec -in p256.key -conv_form compressed",
    "spelled.key": "ec -in p256.key -param_enc explicit",
    "text.key": "pkey -in p256.key -text",
    "pkcs1.key": "rsa -in rsa.key -traditional",
    "primes1.key": "rsa -in primes.key -traditional",
    "locked.key": "pkey -in p256.key -aes128 -passout pass:1234",
    "locked1.key": "rsa -in rsa.key -traditional -aes128 -passout pass:1234",
    "public.key": "pkey -in p256.key -pubout",
    "der.key": "pkey -in p256.key -outform DER",
    "parameters": "ecparam -name prime256v1",
    "request": "req -new -key p256.key -subj /CN=a",
    "trusted.crt": "x509 -in p256.crt -addtrust serverAuth -setalias mine",
    "text.crt": "x509 -in p256.crt -text",
    "compressed.crt": "req -x509 -key compressed.key -subj /CN=a",
    "zero.crt": "req -x509 -key p256.key -subj /CN=a -set_serial 0",
    "der.crt": "x509 -in p256.crt -outform DER",
    "pkcs7.crt": "crl2pkcs7 -nocrl -certfile p256.crt",
    "store": "pkcs12 -export -in p256.crt -inkey p256.key -name café -passout pass:",
    "bags": "pkcs12 -in store -nodes -passin pass:",
}
WORKING = [
    *((f"{it}.crt", f"{it}.key") for it in ("p256", "p384", "ed25519", "rsa")),
    *(("p256.crt", f"{it}.key") for it in ("sec1", "bare", "keytool", "compressed", "spelled")),
    *((f"{it}.crt", "p256.key") for it in ("v1", "trusted", "text", "zero", "old", "chain")),
    ("p256.crt", "text.key"),
    ("p256.crt", "genkey.key"),
    ("p384.crt", "bare384.key"),
    ("rsa.crt", "pkcs1.key"),
    ("bags", "bags"),
    ("windows", "windows"),
]
UNSUPPORTED = [  # which nginx loads
    ("p521.crt", "p521.key", "p521.key: error: the key is on the curve secp521r1"),
    ("k1.crt", "k1.key", "k1.key: error: the key is on the curve secp256k1"),
    ("twisted.crt", "twisted.key", "twisted.key: error: the key is on a curve other than"),
    ("ed448.crt", "ed448.key", "ed448.key: error: the key is Ed448"),
    ("rsa2304.crt", "rsa2304.key", "rsa2304.key: error: the key is RSA of 2304 bits"),
    ("e3.crt", "e3.key", "e3.key: error: the key is RSA with a public exponent below"),
    ("primes.crt", "primes.key", "primes.key: error: the key is RSA with more than two primes"),
    ("primes.crt", "primes1.key", "primes1.key: error: the key is RSA with more than two primes"),
    ("pss.crt", "pss.key", "pss.key: error: the key is RSA-PSS"),
    ("explicit.crt", "explicit.key", "explicit.crt: error: .*explicit curve parameters"),
    ("compressed.crt", "p256.key", "compressed.crt: error: .*compressed point"),
]
WRONG = [  # which nginx refuses too
    ("p256.crt", "other.key", "other.key: error: the key does not match .* in .*p256.crt"),
    ("reversed.crt", "p256.key", "reversed.crt: error: the key's own certificate is not the first"),
    ("p256.crt", "locked.key", "locked.key: error: the key is encrypted"),
    ("rsa.crt", "locked1.key", "locked1.key: error: the key is encrypted"),
    ("p256.crt", "public.key", "public.key: error: .*holds only `PUBLIC KEY`"),
    ("p256.crt", "p256.crt", "p256.crt: error: .*holds only `CERTIFICATE`"),
    ("p256.crt", "der.key", "(?s)der.key: error: .*Give a key as PEM"),
    ("p256.crt", "cut.key", "cut.key: error: .*the END line is missing"),
    ("gap.crt", "p256.key", "gap.crt: .*some of it is missing"),
    ("request", "p256.key", "request: .*holds only `CERTIFICATE REQUEST`"),
    ("pkcs7.crt", "p256.key", "(?s)pkcs7.crt: .*openssl pkcs7 -print_certs"),
    ("der.crt", "p256.key", "(?s)der.crt: .*Convert DER"),
]


def dated(folder, name, start, end):
    """A certificate for p256.key from the authority, valid between these days from now."""
    key, signer = (pem.private_key((folder / it).read_text()) for it in ("p256.key", "ca.key"))
    now = datetime.datetime.now(datetime.UTC)
    issuer, subject = (x509.Name.from_rfc4514_string(f"CN={it}") for it in ("ca", name))
    times = (now + datetime.timedelta(days=it) for it in (start, end))
    made = x509.CertificateBuilder(issuer, subject, key.public_key(), 1, *times)
    (folder / f"{name}.crt").write_bytes(
        made.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM)
    )


def without_version(der, signer):
    """The same certificate as version 1, which OpenSSL itself writes only before 3.2."""

    def value(tag, body):
        size = bytes([len(body)]) if len(body) < 128 else len(body).to_bytes(2).lstrip(b"\0")
        return bytes([tag, *([0x80 + len(size)] if len(body) >= 128 else [])]) + size + body

    signed = x509.load_der_x509_certificate(der).tbs_certificate_bytes
    signed = value(0x30, signed[signed.index(b"\xa0\3\2\1\2") + 5 :])
    signature = signer.sign(signed, ec.ECDSA(hashes.SHA256()))
    algorithm = bytes.fromhex("300a06082a8648ce3d040302")
    return value(0x30, signed + algorithm + value(3, b"\0" + signature))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pem")
    tool("openssl", "version")

    def openssl(name, command):
        command = ["openssl", *shlex.split(command), "-out", name]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    def text(*names):
        return "".join((folder / it).read_text() for it in names)

    for name, options in KEYS.items():
        openssl(f"{name}.key", f"genpkey {options}")
        openssl(f"{name}.crt", f"req -x509 -key {name}.key -subj /CN={name}")
    for name, command in DERIVED.items():
        openssl(name, command)
    for name, days in {
        "good": (-1, 90),
        "soon": (-1, 5),
        "expired": (-9, -2),
        "early": (2, 90),
    }.items():
        dated(folder, name, *days)
    version_1 = without_version(
        pem.certificates(text("good.crt"))[0], pem.private_key(text("ca.key"))
    )
    lines = text("p256.crt").splitlines(keepends=True)
    for name, content in {
        "v1.crt": pem.write_certificates([version_1]),
        "genkey.key": text("parameters", "sec1.key"),
        "old.crt": text("p256.crt").replace(" CERT", " X509 CERT"),
        "chain.crt": text("good.crt", "ca.crt"),
        "reversed.crt": text("ca.crt", "good.crt"),
        "windows": "\ufeff" + text("p256.key", "p256.crt").replace("\n", " \r\n"),
        "cut.key": text("p256.key")[:100],
        "gap.crt": "".join(lines[:2] + lines[3:]),
    }.items():
        (folder / name).write_text(content, newline="")
    return folder


@pytest.fixture
def secure(chain, files):
    def write(*pairs, **more):
        listed = [{"cert": str(files / cert), "key": str(files / key)} for cert, key in pairs]
        tls = {"use": "tls", "with": {"certificates": listed, **more}}
        return chain("tcp", tls, "echo", listen="tcp/7000")

    return write


def nginx_loads(files, folder, cert, key):
    (folder / "passwords").write_text("wrong\n")  # or it would ask at the terminal
    server = f"ssl_certificate {files / cert}; ssl_certificate_key {files / key};"
    return nginx.accepts(folder, f"ssl_password_file passwords; {server}")


def shake(sock, name=None, own=()):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if own:
        context.load_cert_chain(*own)
    with context.wrap_socket(sock, server_hostname=name) as secured:
        secured.sendall(b"hi")
        assert secured.recv(2) == b"hi"
        return secured.getpeercert(binary_form=True)


def test_each_form_that_works_in_nginx_serves(serve, chain, files, tmp_path):
    paths = []
    for port, (cert, key) in enumerate(WORKING, 7000):
        assert nginx_loads(files, tmp_path, cert, key), (cert, key)
        tls = {"use": "tls", "with": {"cert": str(files / cert), "key": str(files / key)}}
        keys = {"name": f"on{port}", "listen": f"tcp/{port}", "pool": {"warm": 0}}
        paths.append(chain("tcp", tls, "echo", isolation="process", **keys))
    host = serve(*paths, workers=1)
    for port, (cert, key) in enumerate(WORKING, 7000):
        written = tool("openssl", "x509", "-in", files / cert)
        assert shake(host.connect(port)) == ssl.PEM_cert_to_DER_cert(written), (cert, key)


def test_other_forms_get_their_file_and_cause(secure, files, tmp_path):
    for case in UNSUPPORTED + WRONG:
        cert, key, said = case
        assert nginx_loads(files, tmp_path, cert, key) == (case in UNSUPPORTED), case
        with pytest.raises(Mistake, match=said):
            check.command.main([str(secure((cert, key)))], standalone_mode=False)


def test_run_names_the_file_and_warns_of_expiry(serve, secure, capsys):
    with pytest.raises(HostError, match=WRONG[0][2]):
        serve(secure(("good.crt", "p256.key"), WRONG[0][:2]))
    names = ("good", "soon", "expired", "early")
    serve(secure(*((f"{it}.crt", "p256.key") for it in names)), isolation="process").close()
    said = capsys.readouterr().err
    assert "soon.crt: the certificate (CN=soon) expires soon" in said
    assert "expired.crt: the certificate (CN=expired) expired at" in said
    assert "early.crt: the certificate (CN=early) is not valid before" in said
    assert "good.crt" not in said


def test_check_and_inspect_show_expiry(secure, edgectl, files):
    path = secure(("chain.crt", "p256.key"), client_ca=str(files / "good.crt"))
    said = tool("openssl", "x509", "-in", files / "ca.crt", "-noout", "-enddate")
    end = datetime.datetime.fromtimestamp(ssl.cert_time_to_seconds(said[9:].strip()), datetime.UTC)
    first = {"source": str(files / "chain.crt"), "subject": "CN=ca", "expires": f"{end:%FT%TZ}"}
    for command in ("check", "inspect"):
        assert f"chain.crt: CN=ca, expires {first['expires']}" in edgectl(command, path)
        rows = json.loads(edgectl(command, path, "--json"))["certificates"]
        assert (len(rows), first in rows) == (2, True)


def test_a_serving_host_takes_the_same_forms_and_shows_expiry(node, secure, files):
    def served():
        return shake(node.socket(kind=socket.SOCK_STREAM))

    def warnings(*arguments):
        process = node.background(*arguments)
        said = process.communicate(timeout=300)
        assert process.returncode == 0, said
        return "".join(filter(None, said))

    refusal = node.cli("deploy", secure(("p521.crt", "p521.key")), status=1)
    assert f"secret `test.key1` ({files}/p521.key): the key is on the curve secp521r1" in refusal
    said = warnings("deploy", secure(("soon.crt", "keytool.key")), "--watch", "0s")
    assert "soon.crt: the certificate (CN=soon) expires soon" in said
    before = served()
    refusal = node.cli("secret", "set", f"test.key1={files}/other.key", status=1)
    assert f"({files}/other.key): the key does not match the certificate in secret" in refusal
    assert served() == before

    pair = [f"test.cert1={files}/expired.crt", f"test.key1={files}/bare.key"]
    assert "expired.crt: the certificate (CN=expired) expired" in warnings("secret", "set", *pair)
    assert served() == pem.certificates((files / "expired.crt").read_text())[0]
    end = expiry.end_of((files / "expired.crt").read_text())
    assert [it["expires"] for it in node.json("secret", "list")] == [end, None]
    assert end in node.cli("secret", "list")
    for command in (["status"], ["status", "test"]):
        assert f"secret `test.cert1` expired at {end}" in warnings(*command)


def test_the_log_says_why_a_client_is_refused(serve, secure, files):
    host = serve(
        secure(("p256.crt", "p256.key"), client_ca=str(files / "ca.crt")), isolation="process"
    )
    shake(host.connect(), own=[files / "good.crt", files / "p256.key"])
    for own, said in (
        (["v1.crt", "p256.key"], "is of X.509 version 1"),
        (["expired.crt", "p256.key"], "has expired"),
        (["early.crt", "p256.key"], "is not valid yet"),
        (["other.crt", "other.key"], "is an authority's"),
        ([], "showed no certificate"),
    ):
        with pytest.raises(ssl.SSLError, match="ALERT"):
            shake(host.connect(), own=[files / it for it in own])
        host.wait_for_log(said)
    assert sum("refused a client" in it["text"] for it in host.logs()) == 5


def test_one_secret_may_hold_both_and_another_stage_s_stays_as_it_is(files):
    both = (files / "bare.key").read_text() + (files / "trusted.crt").read_text()
    secrets = {"certificates.0.cert": "both", "certificates.0.key": "both"}
    tls = {"name": "tls", "built_in": True, "settings": {}, "secrets": secrets}
    own = {"name": "tls", "built_in": False, "settings": {}, "secrets": {"a": "both"}}
    usable = TlsSecrets.of_stages([tls], {"both": both, "word": "hi"}, {}).usable()
    expected = (files / "p256.crt").read_text() + (files / "p256.key").read_text()
    assert usable == {"both": expected, "word": "hi"}
    assert TlsSecrets.of_stages([tls, own], {"both": both}, {}).usable() == {"both": both}


def test_damage_anywhere_is_a_mistake_and_never_a_crash(files):
    rng, refused = random.Random(1), 0
    secrets = {"certificates.0.cert": "cert", "certificates.0.key": "key"}
    stage = {"name": "tls", "built_in": True, "settings": {}, "secrets": secrets}

    def damaged(text):
        first, *body, last = text.splitlines()
        der = bytearray(base64.b64decode("".join(body)))
        at = rng.randrange(rng.choice([24, len(der)]))
        der[at : at + rng.choice([1, 1, 1, 0, 9])] = rng.randbytes(rng.choice([1, 1, 0]))
        return "\n".join([first, base64.b64encode(der).decode(), last])

    pairs = [("p256", "keytool"), ("p256", "spelled"), ("rsa", "pkcs1"), ("rsa", "rsa")]
    for cert, key in [*pairs, ("ed25519", "ed25519"), ("v1", "sec1")] * 400:
        values = {
            "cert": (files / f"{cert}.crt").read_text(),
            "key": (files / f"{key}.key").read_text(),
        }
        part = rng.choice(["cert", "key"])
        values[part] = damaged(values[part])
        expiry.end_of(values["cert"])
        try:
            TlsSecrets.of_stages([stage], values, {}).usable()
        except Mistake:
            refused += 1
    assert 1000 < refused < 2400
