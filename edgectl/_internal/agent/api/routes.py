"""The API's routes, and their OpenAPI description."""

import functools
import re
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from edgectl._internal.agent.api.call import Call, Handler, Route
from edgectl._internal.agent.api.handlers import (
    administration,
    chains,
    devices,
    instances,
    monitoring,
    removal,
    subscribers,
)
from edgectl._internal.agent.api.pooled_keys import steps
from edgectl._internal.daemon_protocol import MAX_PAGE

_CHAIN = "/v1/chains/{tenant}/{name}"
_DEVICE = "/v1/devices/{tenant}/{device}"

# The descriptions, for OpenAPI, of query parameters and of the access rules.
_AFTER = {"after": "Only records with a higher `sequence`."}
_WAIT = {"wait": f"Wait up to so many seconds for it, at most {devices.MAX_WAIT}."}
_KEY = {"key": "With the same again, it is the same request. Also the header `Idempotency-Key`."}
_RELOAD_TIMEOUT = (
    f"Seconds for the new edgectl to get ready: by default {administration.RELOAD_SECONDS}, "
    f"and at most {administration.MAX_RELOAD_SECONDS}."
)
_HOST = "Another host of the pool, to which the request is passed on."
_ACCESS = {
    "anyone": "For any token. A tenant gets only its own.",
    "tenant": "For the tenant in the path, and the operator.",
    "operator": "For the operator.",
}


async def describe(_: Call) -> Any:
    """Show this description."""
    return openapi()


def _of_keys(
    method: str, path: str, handler: Handler, body: type[BaseModel] | None = None, **more: Any
) -> Route:
    return Route(method, f"{_CHAIN}/{path}", "tenant", handler, body, **more)


def _step(name: str, step: steps.Step) -> Route:
    """The route by which one host has another do a step of an action on a chain's keys."""
    return Route(
        "POST",
        f"{_CHAIN}/steps/{name}",
        "host",
        functools.partial(steps.answer, name),
        is_login=step.kind == "login",
        is_read=step.kind == "read",
        is_public=False,
    )


ROUTES = [
    Route("GET", "/v1/openapi.json", "anyone", describe),
    Route("GET", "/v1/self", "anyone", administration.show_self),
    Route("GET", "/v1/chains", "anyone", chains.list_chains),
    Route(
        "GET",
        _CHAIN,
        "tenant",
        chains.show_chain,
        query={"after": "Wait up to 10 s for the answer's `tag` to differ from this."},
    ),
    Route("PUT", _CHAIN, "tenant", chains.deploy, chains.Deploy, upload="bundle"),
    Route(
        "DELETE",
        _CHAIN,
        "tenant",
        removal.remove,
        query={"data": "`delete` also deletes the data of its keys. The default is `keep`."},
    ),
    Route("GET", f"{_CHAIN}/blobs", "tenant", chains.list_blobs),
    Route("POST", f"{_CHAIN}/rollback", "tenant", chains.roll_back, chains.Rollback),
    Route(
        "GET",
        f"{_CHAIN}/clients",
        "tenant",
        subscribers.list_subscribers,
        query={"name": "Only the subscriber of this name."},
        is_per_host=True,
    ),
    Route(
        "PATCH",
        f"{_CHAIN}/clients",
        "tenant",
        subscribers.edit_subscribers,
        subscribers.SubscribersEdit,
        is_per_host=True,
        is_public=False,
    ),
    _of_keys(
        "GET",
        "instances",
        instances.list_keys,
        query={
            "after": "The `next` of the page before.",
            "limit": f"The most keys on the page, up to and by default {MAX_PAGE}.",
        },
    ),
    _of_keys("POST", "instances/end", instances.end, instances.OneKey),
    _of_keys("POST", "instances/delete", instances.delete, instances.OneKey),
    _of_keys(
        "POST",
        "instances/export",
        instances.export,
        instances.OneKey,
        content_type="application/x-tar",
    ),
    _of_keys("POST", "instances/import", instances.import_, instances.Import, upload="archive"),
    _of_keys("POST", "instances/logout", instances.log_out, instances.OneKey, is_login=True),
    _of_keys("POST", "instances/bind", instances.bind, instances.Bind, is_login=True),
    Route("GET", "/v1/storage", "anyone", instances.list_stores),
    _of_keys("GET", "storage", instances.summary),
    Route(
        "DELETE",
        f"{_CHAIN}/storage",
        "tenant",
        removal.purge,
        query={"if_empty": "1 deletes nothing if a key has data."},
    ),
    _of_keys("POST", "storage/backup", instances.backup, content_type="application/octet-stream"),
    _of_keys("POST", "storage/restore", instances.restore, upload="backup"),
    *(_step(name, step) for name, step in steps.STEPS.items()),
    Route("GET", "/v1/secrets/{tenant}", "tenant", chains.list_secrets),
    Route("PATCH", "/v1/secrets/{tenant}", "tenant", chains.edit_secrets, chains.SecretsEdit),
    Route(
        "GET",
        "/v1/status",
        "anyone",
        monitoring.status,
        query={"deployments": "0 leaves them out."},
        is_per_host=True,
    ),
    Route(
        "GET",
        "/v1/metrics",
        "anyone",
        monitoring.show_metrics,
        content_type="text/plain",
        is_per_host=True,
    ),
    Route("GET", "/v1/logs", "anyone", monitoring.logs, query=_AFTER, is_per_host=True),
    Route(
        "GET",
        f"{_CHAIN}/access-log",
        "tenant",
        monitoring.access_log,
        query={
            "after": "The `next` of the page before. Without it, the oldest lines come first.",
            "last": "In place of `after`: start this many lines before the end.",
        },
        is_per_host=True,
    ),
    Route("GET", "/v1/audit", "anyone", monitoring.audit, query=_AFTER, is_per_host=True),
    Route("GET", "/v1/flows", "anyone", monitoring.flows, is_per_host=True),
    Route(
        "POST",
        "/v1/capture",
        "anyone",
        monitoring.capture,
        monitoring.Capture,
        content_type="application/octet-stream",
        is_per_host=True,
        outlasts_reload=True,
    ),
    Route("GET", "/v1/devices", "anyone", devices.list_devices),
    Route("GET", _DEVICE, "tenant", devices.show_device),
    Route("PUT", _DEVICE, "tenant", devices.add_device, devices.NewDevice),
    Route("DELETE", _DEVICE, "tenant", devices.remove_device),
    Route(
        "POST",
        _DEVICE + "/call/{procedure}",
        "tenant",
        devices.call_device,
        devices.Arguments,
        query=_WAIT | _KEY,
    ),
    Route("GET", _DEVICE + "/requests/{request}", "tenant", devices.show_request, query=_WAIT),
    Route("GET", f"{_DEVICE}/log", "tenant", devices.show_device_log, query=_AFTER | _WAIT),
    Route("GET", "/v1/hosts", "anyone", administration.list_hosts),
    Route(
        "PATCH", "/v1/hosts/{name}", "operator", administration.edit_host, administration.HostEdit
    ),
    Route("DELETE", "/v1/hosts/{name}", "operator", administration.forget_host),
    Route(
        "POST",
        "/v1/reload",
        "operator",
        administration.reload,
        query={"timeout": _RELOAD_TIMEOUT},
        outlasts_reload=True,
    ),
    Route("GET", "/v1/tokens", "operator", administration.list_tokens),
    Route("POST", "/v1/tokens", "operator", administration.create_token, administration.NewToken),
    Route("DELETE", "/v1/tokens/{id}", "operator", administration.revoke_token),
    Route("GET", "/v1/map", "operator", administration.list_map, is_public=False),
    Route(
        "POST",
        "/v1/steering",
        "operator",
        administration.steer,
        administration.Steering,
        is_public=False,
    ),
]


def _openapi_operation(route: Route) -> dict[str, Any]:
    string = {"type": "string"}
    parameters: list[dict[str, Any]] = []
    for name in re.findall(r"{(\w+)}", route.path):
        parameters.append({"name": name, "in": "path", "required": True, "schema": string})
    query = route.query | ({"host": _HOST} if route.is_per_host else {})
    for name, description in query.items():
        parameters.append(
            {"name": name, "in": "query", "description": description, "schema": string}
        )
    error = {"type": "object", "properties": {"error": string}, "required": ["error"]}
    operation = {
        "summary": route.handler.__doc__,
        "description": _ACCESS[route.access],
        "parameters": parameters,
        "responses": {
            "200": {"description": "Done.", "content": {route.content_type: {}}},
            "default": {
                "description": "Refused. The first line of `error` is the cause.",
                "content": {"application/json": {"schema": error}},
            },
        },
    }
    schema: dict[str, Any]
    if route.body:
        media_type = "application/json"
        schema = {"$ref": f"#/components/schemas/{route.body.__name__}"}
        if route.upload:
            file = string | {"contentMediaType": "application/x-tar"}
            parts = {"request": schema, route.upload: file}
            media_type = "multipart/form-data"
            schema = {"type": "object", "properties": parts, "required": [route.upload]}
    elif route.upload:  # the file is the whole body
        media_type = "application/octet-stream"
        schema = string | {"contentMediaType": media_type}
    else:
        return operation
    content = {media_type: {"schema": schema}}
    return operation | {"requestBody": {"required": True, "content": content}}


def openapi() -> dict[str, Any]:
    """The description of the public routes. docs/openapi.json is a copy, which a test checks."""
    paths: dict[str, dict[str, Any]] = {}
    public = [route for route in ROUTES if route.is_public]
    for route in public:
        paths.setdefault(route.path, {})[route.method.lower()] = _openapi_operation(route)
    _, schemas = models_json_schema(
        [(route.body, "validation") for route in public if route.body],
        ref_template="#/components/schemas/{model}",
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "edgectl", "version": "1"},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
