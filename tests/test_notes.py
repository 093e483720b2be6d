"""The example chains/notes, in two browsers."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

from browser_tab import opened
from support import ON_ARM, ROOT, need

MARKUP = "<img src=x onerror=alert(1)> ' \" & é"


def notes(tab):
    assert tab.evaluate("document.title") == "Notes", tab.evaluate("document.body.innerText")
    return tab.evaluate("[...document.querySelectorAll('li span')].map(it => it.textContent)")


def add(tab, text):
    tab.navigate(f"add.text.value = {json.dumps(text)}; add.requestSubmit()")


def test_each_browser_has_its_own_notes_and_keeps_them(serve, edgectl, tmp_path):
    need(not ON_ARM, "programs need x86-64", obtainable=False)
    need(Path("/usr/lib/python3/dist-packages/flask").exists(), "python3-flask is not installed")
    host = serve(ROOT / "chains/notes/front.yaml", ROOT / "chains/notes/app", workers=2)
    url = f"https://{host.address}:8447/"
    with opened(tmp_path / "a", host.address) as ada, opened(tmp_path / "b", host.address) as bob:
        for tab, texts in ((ada, ["milk", "eggs", MARKUP]), (bob, ["bread"])):
            tab.open(url)
            assert notes(tab) == []
            for text in texts:
                add(tab, text)
        ada.navigate("document.querySelector('li button').click()")
        assert ada.evaluate("document.cookie") == ""

        # A form with another user's token, which is the best that another site could make.
        ada.evaluate(f"add.token.value = '{bob.evaluate('add.token.value')}'")
        add(ada, "forged")
        assert ada.evaluate("document.title") == "403 Forbidden"

        def assert_kept():
            for tab in (ada, bob):
                tab.open(url)
            assert (notes(ada), notes(bob)) == (["eggs", MARKUP], ["bread"])

        assert_kept()
        keys = [row["key"] for row in host.instances("notes-app")]
        assert [host.end_instance("notes-app", key) for key in keys] == [True, True]
        assert_kept()
        assert [it["crashed"] for it in host.status()["chains"]] == [0, 0]
        host.restart(crash=True)
        assert_kept()

    exported = []
    for number, key in enumerate(keys):
        edgectl("instances", "export", "notes-app", key, "-o", f"{number}.tar", home=host.home)
        with tarfile.open(tmp_path / f"{number}.tar") as tar:
            assert tar.getnames() == [".", "notes.db"]
            (path := tmp_path / f"{number}.db").write_bytes(tar.extractfile("notes.db").read())
        with closing(sqlite3.connect(path)) as database:
            exported.append([text for (text,) in database.execute("SELECT text FROM notes")])
    assert sorted(exported) == [["bread"], ["eggs", MARKUP]]
