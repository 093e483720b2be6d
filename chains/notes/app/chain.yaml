# A copy of app.py for each session, with a /data of its own. It needs Debian's python3-flask.
name: notes-app
instance: per-key
storage: 16MiB
stages:
  - program: [/usr/bin/python3, /app/app.py]
    files:
      /app: .
      /usr/lib/python3.11: /usr/lib/python3.11
      /usr/lib/python3/dist-packages/click: /usr/lib/python3/dist-packages/click
      /usr/lib/python3/dist-packages/flask: /usr/lib/python3/dist-packages/flask
      /usr/lib/python3/dist-packages/itsdangerous: /usr/lib/python3/dist-packages/itsdangerous
      /usr/lib/python3/dist-packages/jinja2: /usr/lib/python3/dist-packages/jinja2
      /usr/lib/python3/dist-packages/markupsafe: /usr/lib/python3/dist-packages/markupsafe
      /usr/lib/python3/dist-packages/werkzeug: /usr/lib/python3/dist-packages/werkzeug
    exclude: [/usr/lib/python3.11/test, /usr/lib/python3.11/config-*]
