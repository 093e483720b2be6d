import sqlite3
from contextlib import closing

from flask import Flask, request

app = Flask(__name__)


def database():
    return closing(sqlite3.connect("/tmp/visits.db"))


@app.get("/count")
def count():
    with database() as db, db:
        db.execute("insert into visits values (?)", [request.remote_addr])
        return str(db.execute("select count(*) from visits").fetchone()[0])


@app.post("/echo")
def echo():
    with database() as db, db:
        db.execute("create table bodies as select ? as body", [request.get_data()])
    with database() as db:
        return db.execute("select body from bodies").fetchone()[0]


with database() as first:
    first.executescript("pragma journal_mode = wal; create table visits (address)")
app.run(port=8000)
