"""The client of bench_notes: loads the notes example's page once for each of many sessions.

    notes_client.py ADDRESS PORT SESSIONS_FILE COUNT

Without that file, the sessions are new, and the file then keeps their cookies. Otherwise they are
those of the file, and each page must have the token that its session's database had at first.
Prints a JSON list of the microseconds from each connection's start to the end of its reply.
"""

import json
import re
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path


def main(address: str, port: str, file: str, count: str) -> None:
    sessions_file = Path(file)
    tokens = json.loads(sessions_file.read_text()) if sessions_file.exists() else {}
    times_us = []
    for cookie in list(tokens) or [""] * int(count):
        time.sleep(0.01)
        with closing(HTTPConnection(address, int(port), timeout=60)) as connection:
            start = time.perf_counter()
            connection.request("GET", "/", headers={"Cookie": cookie} if cookie else {})
            response = connection.getresponse()
            page = response.read().decode()
            times_us.append(1e6 * (time.perf_counter() - start))
        assert response.status == 200, page
        token = re.findall(r'value="([0-9a-f]{64})"', page)[0]
        session = cookie or response.headers["Set-Cookie"].partition(";")[0]
        assert tokens.setdefault(session, token) == token, "a session has lost its database"
    assert len(set(tokens.values())) == int(count), "sessions share a database"
    sessions_file.write_text(json.dumps(tokens))
    print(json.dumps(times_us))


if __name__ == "__main__":
    main(*sys.argv[1:])
