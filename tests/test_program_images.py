"""Container images: those of umoci and skopeo, from a real registry, and hostile ones."""

import base64
import gzip
import json
import os
import random
import shutil
import stat
import tarfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import zstandard
from container_images import (
    MTIME,
    Layout,
    busybox_layer,
    entry,
    folder,
    hard_link,
    link,
    old_docker_save,
    tar,
)
from hosts import certificate, cli, loopback, registry
from program_bundles import Built, refusal, write_chain, write_files
from support import ON_ARM, need, tool
from test_registry import World, basic, is_download

from edgectl._internal import places
from edgectl._internal.build import oci
from edgectl._internal.build.programs import root
from edgectl._internal.build.programs.container_images import reading, references, remote
from edgectl._internal.build.programs.errors import ProgramError

COMMAND = {"Cmd": ["/bin/sh"]}


@pytest.fixture(autouse=True)
def _fresh(tmp_path, monkeypatch):
    """Each test starts with no image in the cache, and with no login or proxy of the user's."""
    need(not ON_ARM, "programs need x86-64", obtainable=False)
    need(Path("/bin/busybox").exists(), "busybox-static is not installed")
    forget_images()
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
    monkeypatch.setenv("no_proxy", "*")


def forget_images():
    shutil.rmtree(places.cache() / "images", ignore_errors=True)
    remote._resolved.clear()


@pytest.fixture
def chain_with(tmp_path):
    """Gives a chain whose image has busybox, and then these layers."""

    def make(*layers, config=COMMAND, **stage):
        layout = Layout(tmp_path / "app/image")
        layout.tag("v1", layout.image([busybox_layer(), *layers], **config))
        return write_chain(tmp_path / "app", image="image", **stage)

    return make


def skopeo(*arguments):
    need(shutil.which("skopeo"), "skopeo is not installed")
    tool("skopeo", "--insecure-policy", "copy", "--quiet", *arguments)


def on_disk(top):
    """What `Built.nodes` should have for a folder."""
    found = {}
    for path in top.rglob("*"):
        status = path.lstat()
        if path.is_symlink():
            data = os.fsencode(path.readlink())
        else:
            data = path.read_bytes() if path.is_file() else None
        mtime = int(status.st_mtime) if data is not None else None
        found[f"/{path.relative_to(top)}"] = (status.st_mode, mtime, data)
    return found


def test_each_form_of_an_image_gives_what_umoci_unpacks(tmp_path):
    need(shutil.which("umoci"), "umoci is not installed")
    image, work = f"{tmp_path}/layout:v1", tmp_path / "work"
    top = work / "rootfs"

    def unpack():
        shutil.rmtree(work, ignore_errors=True)
        tool("umoci", "unpack", "--rootless", "--image", image, work)

    tool("umoci", "init", "--layout", tmp_path / "layout")
    tool("umoci", "new", "--image", image)
    unpack()
    names = ["srv/gone/a", "srv/kept", "srv/becomes-folder", "srv/becomes-file/b", f"{'é' * 120}/x"]
    write_files(top, {name: name for name in names})
    write_files(top, {"etc/passwd": "web:x:33:34::/home/web:/bin/sh\n"})
    write_files(top, {"bin/start": '#!/bin/sh\nread word < kept; echo "$1 $A $B $HOME $word"\n'})
    (top / "bin/start").chmod(0o755)
    shutil.copy("/bin/busybox", top / "bin/sh")
    os.link(top / "srv/kept", top / "srv/hard")
    (top / "srv/soft").symlink_to("/no/where")
    tool("umoci", "repack", "--refresh-bundle", "--image", image, work)
    for name in ("gone", "becomes-file"):
        shutil.rmtree(top / "srv" / name)
    (top / "srv/becomes-folder").unlink()
    write_files(top, {"srv/becomes-file": "new", "srv/becomes-folder/c": "new"})
    tool("umoci", "repack", "--image", image, work)
    write_files(tmp_path / "opaque", {"only": "new"})
    tool(
        "umoci",
        "insert",
        "--rootless",
        "--opaque",
        "--image",
        image,
        tmp_path / "opaque",
        "é" * 120,
    )
    options = ["entrypoint=start", "cmd=first", "env=A=1", "env=B=2", "workingdir=/srv", "user=web"]
    tool("umoci", "config", "--image", image, *(f"--config.{it}" for it in options))
    unpack()

    def build(name):
        forget_images()
        return Built(write_chain(tmp_path / "app", image=name, env={"B": "mine"}, group="g"))

    built = build("../layout")
    nodes = {
        path: (node.mode, node.mtime if node.data is not None else None, node.data)
        for path, node in built.nodes.items()
        if path not in ("", "/etc/hosts", "/etc/group", "/etc/nsswitch.conf")
    }
    assert nodes == on_disk(top)
    assert built.nodes["/srv/hard"].place == built.nodes["/srv/kept"].place
    assert (built.settings["uid"], built.settings["gid"]) == ("33", "34")
    assert built.run_on_linux(tmp_path / "root") == "first 1 mine /home/web srv/kept\n"

    skopeo(f"oci:{image}", f"docker-archive:{tmp_path}/saved.tar:app:v1")
    skopeo(f"oci:{image}", f"oci-archive:{tmp_path}/oci.tar")
    skopeo("--dest-compress-format=zstd", f"oci:{image}", f"oci:{tmp_path}/zstd:v1")
    (tmp_path / "saved.tgz").write_bytes(gzip.compress((tmp_path / "saved.tar").read_bytes(), 1))
    forms = ["../saved.tar", "../saved.tar:app:v1", "../saved.tgz", "../oci.tar", "oci:../zstd:v1"]
    with registry(tmp_path, address := loopback()) as server:
        server.start()
        for kind in ("oci", "v2s2"):
            forms.append(f"{address}:5000/team/app:{kind}")
            skopeo("--dest-tls-verify=false", "-f", kind, f"oci:{image}", f"docker://{forms[-1]}")
        for form in forms:
            other = build(form)
            assert (other.group["program"], other.settings) == (
                built.group["program"],
                built.settings,
            )


def test_both_forms_of_docker_save_are_read(tmp_path):
    layers = [busybox_layer(), tar(entry("a", b"1")), tar(entry("a", b"2")), tar(entry("a", b"1"))]
    layout = Layout(tmp_path / "layout")
    # Docker's containerd store saves an index whose other platforms are missing.
    absent = {"mediaType": oci.MANIFEST, "digest": oci.digest_of(b""), "size": 0}
    layout.tag(
        "v1", layout.index({"arm64": absent, "amd64": layout.image(layers, bytes, **COMMAND)})
    )
    for content in (old_docker_save(layers, **COMMAND), layout.as_tar(**{"manifest.json": b"[]"})):
        forget_images()
        app = write_files(tmp_path / "app", {"app.tar": content})
        built = Built(write_chain(app, image="app.tar", files={"/app": "."}))
        assert built.nodes["/a"].data == b"1"
        assert built.under("/app") == {"chain.yaml"}
        assert built.stage["name"] == "app"


def test_whiteouts_apply_only_to_lower_layers(chain_with):
    lower = [entry(name) for name in ("d/a/old", "d/b", "d/same", "d/real/kept", "d/pipe")]
    upper = [
        *(entry("d/a/new"), entry("d/a/.wh..wh..opq"), entry("./d/.wh.b"), entry("d/.wh.never")),
        *(entry("d/same", b"new"), entry("d/.wh.same"), entry("d/pipe", kind=tarfile.FIFOTYPE)),
        *(folder("d/was-link"), entry("d/was-link/.wh..wh..opq"), entry(".wh..wh.plnk/1")),
        folder("/d/real", mode=0o700, uid=7),
    ]
    built = Built(chain_with(tar(*lower, link("d/was-link", "real")), b"", tar(*upper)))
    assert built.under("/d") == {"a/new", "same", "real/kept"}
    assert built.nodes["/d/real"][:4] == (stat.S_IFDIR | 0o700, 7, 0, MTIME)
    assert not any(".wh." in path for path in built.nodes)


def test_an_image_s_own_links_are_followed(chain_with, tmp_path):
    lower = tar(folder("usr/lib"), link("lib", "usr/lib"), folder("run"), link("var/run", "/run"))
    upper = tar(entry("lib/a", b"a"), entry("var/run/b"), hard_link("c", "lib/a"))
    app = chain_with(lower, upper, files={"/lib/d": "d", "/c": "d"}, program="sh -c true")
    built = Built(write_files(app, {"d": "mine"}))
    assert (built.under("/usr"), built.under("/run")) == ({"lib/a", "lib/d"}, {"b"})
    assert [built.nodes[path].data for path in ("/usr/lib/a", "/c")] == [b"a", b"mine"]
    assert built.listed("arg") == ["sh", "-c", "true"]


def test_an_image_takes_no_program_or_library_from_this_machine(chain_with):
    assert "Give its path in the image" in refusal(chain_with(program="/bin/true"))
    app = chain_with(program="/true", files={"/true": "/bin/true"})
    assert "needs the loader `/lib64/ld-linux-x86-64.so.2`, which the image lacks" in refusal(app)


def test_a_new_top_layer_leaves_the_lower_ones_as_they_were(chain_with):
    before, after = (Built(chain_with(tar(entry("app", word)))) for word in (b"one", b"two"))
    assert [after.blob(it) for it in after.layers if it not in before.layers] == [b"two"]


def test_nothing_is_written_through_a_link(chain_with, tmp_path):
    victim = write_files(tmp_path / "victim", {"file": "safe"})
    for layers in (
        [tar(link("out", str(victim)), entry("out/file", b"x"))],
        [tar(link("out", str(victim))), tar(entry("out/file", b"x"))],
        [tar(link("out", "../" * 20 + str(victim)), entry("out/file", b"x"))],
        [tar(link("out", "/bin"), entry("out/file", b"x"))],
        [tar(link("out", "../bin")), tar(entry("out/file", b"x"))],
        [tar(link("out", "out"), entry("out/file", b"x"))],
    ):
        assert "writes `/out/file` through the link `/out`" in refusal(chain_with(*layers))
    assert "not a file of the image" in refusal(chain_with(tar(hard_link("a", f"{victim}/file"))))
    # `files` may go through such a link, which leads to a folder inside.
    built = Built(chain_with(tar(link("out", str(victim))), files={"/out/file": "chain.yaml"}))
    assert built.under(str(victim)) == {"file"}
    assert [path.read_text() for path in victim.iterdir()] == ["safe"]


GOOD = tar(entry("a", b"x" * 600), entry("b", b"y"))


@pytest.mark.parametrize(
    ("layer", "said"),
    [
        (tar(entry("../a")), "`..` could leave its root"),
        (tar(entry("a/../../b")), "`..` could leave its root"),
        (tar(hard_link("a", "../etc/passwd")), "`..` could leave its root"),
        (tar(hard_link("a", "bin")), "not a file of the image"),
        (tar(entry("a", size=root.MAX_BYTES)), "larger than 4 GiB"),
        (tar(entry("a" * 300)), "is too long"),
        (tar(entry("a/" * 200 + "b")), "over 128 folders deep"),
        (tar(entry("a", pax_headers={"path": "a\0b"})), "has a zero byte"),
        (tar(entry("a", pax_headers={"comment": "1" * 100_000})), "headers are larger than"),
        (tar(entry("a", pax_headers={"mtime": "1e400"})), "is damaged"),
        (tar(entry("a", uid=2**40)), "out of range"),
        (tar(link("a", "")), "no valid target"),
        (tar(entry("bin/busybox/a")), "which is a file"),
        (tar(entry(".")), "replaces the top folder"),
        (GOOD[:700], "cut short"),
        (GOOD[:1536] + b"?" + GOOD[1537:], "a bad header"),
        (GOOD + bytes(17 << 20), "bytes after its end"),
        (b"BZh9" * 200, "not a valid tar file"),
    ],
    ids=lambda it: it[:24] if isinstance(it, str) else "",
)
def test_a_hostile_layer_is_named(chain_with, layer, said):
    assert said in refusal(chain_with(layer))


def test_the_limits_count_all_layers_even_when_cached(chain_with, monkeypatch):
    assert "more than 128 layers" in refusal(chain_with(*[tar()] * 128))
    app = chain_with(*[tar(entry("same", bytes(4 << 20)))] * 5)
    Built(app)
    with monkeypatch.context() as patch:
        patch.setattr(root, "MAX_BYTES", 16 << 20)
        assert "larger than" in refusal(app)
    monkeypatch.setattr(root, "MAX_NODES", 100)
    assert "more than 100 files" in refusal(chain_with(tar(*[entry("same")] * 101)))


def test_a_decompression_bomb_is_refused_at_once(tmp_path):
    header = entry("bomb", size=1 << 40)[0].tobuf()
    bomb = zstandard.compress(header) + zstandard.compress(bytes(1 << 26)) * (1 << 10)
    layout = Layout(tmp_path / "image")
    layout.tag("v1", layout.image([bomb], bytes))
    start = time.process_time()
    assert "larger than 4 GiB" in refusal(write_chain(tmp_path, image="image"))
    assert time.process_time() - start < 2
    assert not list((places.cache() / "images").rglob("*.*"))

    headers = entry("a", pax_headers={"comment": "x" * 30_000})[0].tobuf()
    layout = Layout(tmp_path / "image")
    layout.tag("v1", layout.image([zstandard.compress(headers * 100) * 5000], bytes))
    assert "headers in a layer take over 128 MiB" in refusal(tmp_path)


def test_the_wrong_image_is_named(chain_with, tmp_path):
    def said(image):
        forget_images()
        return refusal(write_chain(tmp_path / "app", image=image))

    assert "the image has no command" in refusal(chain_with(config={"Cmd": None}))
    assert "not valid at `config.Env.0`" in refusal(chain_with(config={"Env": ["A=\0"]}))
    assert "the user `web` is not in" in refusal(chain_with(config={"User": "web", **COMMAND}))
    assert "is for `linux/arm64`" in refusal(chain_with(config={"architecture": "arm64"}))

    layout = Layout(tmp_path / "several")
    layout.tag("one", layout.index({"arm64": layout.image([]), "s390x": layout.image([])}))
    layout.tag("two", layout.image([GOOD], bytes))
    assert "it has several images\nWrite `image: PATH:TAG`, with one of `one, two`" in said(
        "../several"
    )
    assert "it has no image `three`" in said("../several:three")
    assert "is for `linux/arm64, linux/s390x`" in said("../several:one")
    blob = layout.path / "blobs/sha256" / oci.digest_of(GOOD)[7:]
    blob.write_bytes(GOOD.replace(b"xx", b"zz"))
    assert "does not match its digest" in said("../several:two")
    blob.unlink()
    blob.symlink_to(write_files(tmp_path, {"outside": GOOD}) / "outside")
    assert "it lacks `blobs/sha256/" in said("../several:two")

    changed = old_docker_save([GOOD]).replace(b"xx", b"zz")
    write_files(tmp_path, {"changed.tar": changed, "export.tar": GOOD, "text.tar": "hello"})
    assert "does not match its digest" in said("../changed.tar")
    assert "from `docker save` (not `export`)" in said("../export.tar")
    assert "cannot be read as a tar file" in said("../text.tar")
    assert "no file or folder `app.tar`" in said("app.tar")
    assert "neither an image's name nor a file" in said("Not An Image")


def mutated(chance, content):
    """Changes a few bytes, and mostly mends the tar headers' checksums so that they are read."""
    data = bytearray(content)
    words = [
        b"\0",
        b"\xff" * 4,
        b"../",
        b"/",
        b".wh.",
        b"7777",
        b"-1",
        b"x",
        b"g",
        b"L",
        b"S",
        b"1",
    ]
    words += [b"2", b"5", b"null", b"[]", b"\x80"]
    fields = [0, 1, 100, 108, 124, 133, 136, 156, 157, 345]
    filled = [at for at in range(0, len(data), 512) if any(data[at : at + 512])]
    for _ in range(chance.randrange(1, 4)):
        block = chance.choice(filled)
        at = block + chance.choice([*fields, *(chance.randrange(200) for _ in range(5))])
        word = chance.choice(words)
        data[at : at + len(word)] = word
        if data[block + 257 : block + 262] == b"ustar" and chance.random() < 0.9:
            data[block + 148 : block + 156] = b" " * 8
            data[block + 148 : block + 155] = b"%06o\0" % sum(data[block : block + 512])
    return bytes(data[: chance.choice([len(data)] * 9 + [chance.randrange(len(data))])])


def test_any_damage_gives_a_sound_tree_or_a_named_error(tmp_path, monkeypatch):
    monkeypatch.setattr(places, "sync", lambda _: None)
    layer = tar(
        *(folder("d"), entry("d/a", b"one"), link("l", "d"), entry("l/b", b"two")),
        *(hard_link("h", "d/a"), entry("d/.wh.a"), entry("é" * 60, b"3", mtime=1.5)),
    )
    layout = Layout(tmp_path / "layout")
    layout.tag("v1", layout.index({"amd64": layout.image([layer], **COMMAND)}))
    compressed = [gzip.compress(layer, mtime=0), zstandard.compress(layer)]
    chance, outcomes = random.Random(int(os.environ.get("FUZZ_SEED", 1))), set()

    def with_layer(content):
        fresh = Layout(tmp_path / "fresh")
        fresh.tag("v1", fresh.image([content], bytes))
        content = fresh.as_tar()
        shutil.rmtree(fresh.path)
        return content

    makers = [
        lambda: old_docker_save([layer, mutated(chance, layer)]),
        lambda: old_docker_save([mutated(chance, layer), layer]),
        lambda: with_layer(mutated(chance, chance.choice(compressed) + b"\0") or b"?"),
        lambda: mutated(chance, old_docker_save([layer, layer], **COMMAND)),
        lambda: mutated(chance, layout.as_tar()),
    ]
    for _ in range(int(os.environ.get("FUZZ_RUNS", 600))):
        (tmp_path / "a.tar").write_bytes(chance.choice(makers)())
        tree = root.Root()
        try:
            reading.read(reading.LocalImage(tmp_path / "a.tar", None), tree)
        except ProgramError as error:
            outcomes.add(error.cause[:28])
            continue
        outcomes.add("read")
        for path, node in tree.walk():
            assert "\0" not in path
            assert not {"", ".", ".."} & set(path.split("/")[1:])
            if isinstance(node, root.File):
                assert oci.digest_of(node.content.read()) == f"sha256:{node.content.digest}"
    assert "read" in outcomes
    assert len(outcomes) > 8


# ---- Registries ----

DIGEST = oci.digest_of(b"")


@pytest.mark.parametrize(
    ("typed", "parsed"),
    [
        ("python", "https registry-1.docker.io library/python latest"),
        ("docker.io/node:20", "https registry-1.docker.io library/node 20"),
        ("docker://acme/a_b:1.0", "https registry-1.docker.io acme/a_b 1.0"),
        (f"ghcr.io/a/b/c:v1@{DIGEST}", f"https ghcr.io a/b/c {DIGEST}"),
        ("localhost:5000/a", "https,http localhost:5000 a latest"),
        ("[::1]:5000/a", "https,http [::1]:5000 a latest"),
        ("localhost.example/a", "https localhost.example a latest"),
        ("http://registry/a", "http registry a latest"),
        *(
            (typed, None)
            for typed in ("A", "a/../b", "a:b?c", "x.io:99999/a", "u:p@x.io/a", "ftp://a")
        ),
    ],
)
def test_references_are_read_as_docker_reads_them(typed, parsed):
    if parsed is None:
        with pytest.raises(ProgramError):
            references.parse(typed)
    else:
        *rest, schemes = references.parse(typed)
        assert " ".join([",".join(schemes), *rest]) == parsed


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A real registry, whose `app:v1` is for two platforms."""
    with World(tmp_path_factory.mktemp("registry")) as world:
        layout = Layout(world.folder / "layout")
        images = {
            name: layout.image(
                [busybox_layer(), tar(entry("a", name.encode()))], architecture=name, **COMMAND
            )
            for name in ("arm64", "amd64")
        }
        layout.tag("v1", index := layout.index(images))
        world.pinned = index["digest"]
        to = "docker://{}:{}/app:v1".format(*world.real.address)
        skopeo("--all", "--dest-tls-verify=false", f"oci:{layout.path}:v1", to)
        yield world


def test_an_image_is_fetched_once_and_a_pinned_one_needs_no_registry(world, tmp_path):
    front = world.server(lambda _: None)
    app = write_chain(tmp_path, image=f"{front.url}/app:v1")
    assert "not checked" in (cli("check", app) and cli.said)
    assert front.requests == []
    assert Built(app).nodes["/a"].data == b"amd64"
    front.requests.clear()
    remote._resolved.clear()
    Built(app)
    Built(write_chain(tmp_path, image=f"{front.url}/app@{world.pinned}"))
    assert [it.path for it in front.requests] == ["/v2/app/manifests/v1"]
    said = refusal(write_chain(tmp_path, image=f"{front.url}/app:v2"))
    assert "MANIFEST_UNKNOWN" in said
    assert "Connection refused" in refusal(write_chain(tmp_path, image=f"{loopback()}:1/app"))


@pytest.mark.parametrize(
    ("part", "size"), [("manifests/sha256", "small"), ("blobs", "small"), ("blobs", "large")]
)
def test_what_a_registry_sends_is_verified(world, tmp_path, part, size):
    def tamper(request):
        status, headers, body = request.forward()
        if part in request.path and (size == "large") == (len(body) > 10_000):
            tampered.append(request.path)
            body = body[:-1] + b" "
        return status, headers, body

    tampered = []
    app = write_chain(tmp_path, image=f"{world.server(tamper).url}/app:v1")
    assert "does not match its digest" in refusal(app)
    assert len(tampered) == 1


@pytest.mark.parametrize("kept_in", ["auths", "a helper", "nothing"])
def test_a_login_goes_only_to_the_registry_s_token_service(world, tmp_path, monkeypatch, kept_in):
    address = loopback()
    pair = certificate(tmp_path, "all", address)
    monkeypatch.setenv("SSL_CERT_FILE", pair["cert"])
    storage = world.server(lambda _: None, address, pair=pair)
    issuer = world.server(lambda _: (200, {}, b'{"token": "good"}'), address, pair=pair)

    def answer(request):
        if request.headers["Authorization"] != "Bearer good":
            return 401, {"WWW-Authenticate": f'Bearer realm="{issuer.url}",scope="pull"'}, b""
        if is_download(request):
            return 307, {"Location": storage.url + request.path}, b""

    host = world.server(answer, address, pair=pair).url.removeprefix("https://")
    config = {"auths": {address: {"auth": base64.b64encode(b"another:port").decode()}}}
    if kept_in == "auths":
        config["auths"][f"https://{host}/v2/"] = {"auth": basic("sesame").split()[1]}
    elif kept_in == "a helper":
        config["credsStore"] = "test"
        login = json.dumps({"Username": "edge", "Secret": "sesame"})
        script = f"#!/bin/sh\nread host; [ \"$1 $host\" = 'get {host}' ] && echo '{login}'\n"
        write_files(tmp_path, {"bin/docker-credential-test": script})
        (tmp_path / "bin/docker-credential-test").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    write_files(tmp_path, {"docker/config.json": json.dumps(config)})

    assert Built(write_chain(tmp_path / "app", image=f"{host}/app:v1")).nodes["/a"].data == b"amd64"
    expected = None if kept_in == "nothing" else basic("sesame")
    assert [it.headers["Authorization"] for it in issuer.requests] == [expected]
    assert {it.headers["Authorization"] for it in storage.requests} == {None}

    forget_images()
    monkeypatch.delenv("SSL_CERT_FILE")
    assert "certificate verify failed" in refusal(tmp_path / "app")


def test_a_real_registry_s_password_is_asked_for_by_name(tmp_path):
    need(shutil.which("htpasswd"), "htpasswd is not installed")
    tool("htpasswd", "-Bbc", tmp_path / "users", "edge", "sesame")
    auth = {"htpasswd": {"realm": "test", "path": str(tmp_path / "users")}}
    layout = Layout(tmp_path / "layout")
    layout.tag("v1", layout.image([busybox_layer()], **COMMAND))
    with ExitStack() as stack:
        stack.enter_context(registry(tmp_path, address := loopback(), auth=auth)).start()
        image = f"{address}:5000/app:v1"
        options = ["--dest-tls-verify=false", "--dest-creds=edge:sesame"]
        skopeo(*options, f"oci:{layout.path}:v1", f"docker://{image}")
        app = write_chain(tmp_path / "app", image=image)
        assert f"run `docker login {address}:5000`" in refusal(app)
        options = ["--tls-verify=false", f"--authfile={tmp_path}/docker/config.json"]
        tool("skopeo", "login", *options, "-u", "edge", "-p", "sesame", f"{address}:5000")
        assert Built(app).listed("arg") == ["/bin/sh"]


def test_a_proxy_is_used_but_not_the_passwords_in_netrc(world, tmp_path, monkeypatch):
    proxy = world.server(lambda _: None)
    write_files(tmp_path, {"netrc": "default login edge password sesame\n"})
    for name, value in {
        "http_proxy": proxy.url,
        "no_proxy": "",
        "NETRC": tmp_path / "netrc",
    }.items():
        monkeypatch.setenv(name, str(value))
    Built(write_chain(tmp_path / "app", image="http://{}:{}/app:v1".format(*world.real.address)))
    assert {it.headers["Authorization"] for it in proxy.requests} == {None}
