"""One person's notes. The app has no users and no login: each session gets its own copy of it."""

import secrets
import sqlite3
from contextlib import closing

from flask import Flask, abort, g, redirect, render_template, request

DATABASE = "/data/notes.db"
SCHEMA = """
    CREATE TABLE IF NOT EXISTS notes (id INTEGER PRIMARY KEY AUTOINCREMENT, text TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
"""
MAX_NOTE = 10_000  # characters

app = Flask(__name__)
app.config["MAX_CONTENT_LENGTH"] = 16 * MAX_NOTE


def database():
    if "database" not in g:
        g.database = sqlite3.connect(DATABASE)
    return g.database


@app.teardown_appcontext
def close_database(_):
    if "database" in g:
        g.database.close()


@app.before_request
def check_token():
    if request.method == "POST":
        given = request.form.get("token", "")
        if not secrets.compare_digest(given.encode(), TOKEN.encode()):
            abort(403, "This form is not from your notes. Load the page again.")


@app.after_request
def add_headers(response):
    policy = "default-src 'none'; form-action 'self'; frame-ancestors 'none'"
    response.headers["Content-Security-Policy"] = policy
    response.headers["Cache-Control"] = "no-store"
    return response


@app.get("/")
def show():
    notes = database().execute("SELECT id, text FROM notes ORDER BY id").fetchall()
    return render_template("notes.html", notes=notes, token=TOKEN, max_note=MAX_NOTE)


@app.post("/notes")
def add():
    text = request.form["text"].strip()
    if not 0 < len(text) <= MAX_NOTE:
        abort(400, f"A note has 1 to {MAX_NOTE:,} characters.")
    try:
        with database() as transaction:
            transaction.execute("INSERT INTO notes (text) VALUES (?)", [text])
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
            raise
        return "There is no room for this note. Delete some others first.", 507
    return redirect("/", 303)


@app.post("/notes/<int(max=9223372036854775807):number>/delete")
def delete(number):
    with database() as transaction:
        transaction.execute("DELETE FROM notes WHERE id = ?", [number])
    return redirect("/", 303)


# All that comes before the first use of /data is done once, and shared by every session.
app.jinja_env.get_template("notes.html")

with closing(sqlite3.connect(DATABASE)) as setup, setup:
    setup.executescript(SCHEMA)
    # Another site can make a browser post a form here, but cannot read this token from the page.
    setup.execute("INSERT OR IGNORE INTO settings VALUES ('token', ?)", [secrets.token_hex()])
    [TOKEN] = setup.execute("SELECT value FROM settings WHERE name = 'token'").fetchone()

app.run(port=8000, load_dotenv=False)
