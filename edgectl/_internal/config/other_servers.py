"""What to write in chain.yaml in place of a word from nginx's or Caddy's configuration."""

_ADVICE = {
    "upstream upstreams servers proxy_pass reverse_proxy": (
        "List the addresses under the chain's `backends`, and give a route of the `route` stage "
        "that backend's name as `backend`."
    ),
    "location handle handle_path": "A route of the `route` stage chooses requests by `path`.",
    "server_name": "A route of the `route` stage, or a `static` stage, chooses requests by `host`.",
    "proxy_set_header header_up": "A route sets headers with `request_headers`.",
    "add_header header_down": "A route or a `static` stage sets headers with `response_headers`.",
    "hsts": "Put `Strict-Transport-Security` in `response_headers`, on a route or on `static`.",
    "return redir": "A route redirects with `redirect`. A request that nothing takes gets a 404.",
    "rewrite": "A route can only take its `path` off a request, with `strip_prefix: true`.",
    "websocket websockets": "Remove it. `route` passes WebSockets on without a setting.",
    "proxy_read_timeout": "That is the `route` stage's `timeout`.",
    "client_max_body_size": "That is the `http` stage's `max_body`.",
    "http2": "That is the `http` stage's `h2`.",
    "ssl ssl_certificate ssl_certificate_key": "That is the `tls` stage, with `cert` and `key`.",
    "file_server alias": "The `static` stage serves files, with `root` and `prefix`.",
    "try_files": "For a single-page app, give the `static` stage `fallback: index.html`.",
    "gzip encode": "`static` has `compress`. A backend has to compress its own responses.",
}
_BY_WORD = {word: text for words, text in _ADVICE.items() for word in words.split()}


def advice(word: str) -> str | None:
    """The fix for an unknown key or stage, in lower case, if it is one of those servers' words."""
    return _BY_WORD.get(word)
