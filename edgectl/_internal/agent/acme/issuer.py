"""Starts the orders that are due, and stores their outcomes, while this host is the one to order.

A host claims each order in a transaction, so only one orders even while hosts disagree on who
should. If that host is lost, the next one orders again.
"""

import asyncio
import json
import os
import signal
import sys
import time
from contextlib import suppress
from subprocess import PIPE

from edgectl._internal.agent import settings
from edgectl._internal.agent.acme import schedule
from edgectl._internal.agent.acme.deploys import open_account_key
from edgectl._internal.agent.acme.messages import ExternalAccount, Failure, Order, Outcome, Success
from edgectl._internal.agent.gate import Gate
from edgectl._internal.agent.logs import log, log_sparingly, timestamp
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.store import acme_records
from edgectl._internal.agent.store.acme_records import ACCOUNTS, CERTIFICATES, Account, Certificate
from edgectl._internal.agent.store.desired_state import Store, Transaction
from edgectl._internal.agent.store.records import Chain, Issued
from edgectl._internal.agent.store.vault import Vault
from edgectl._internal.credentials import acme_settings
from edgectl._internal.credentials.acme_settings import Request

_MAX_ORDERS = 4  # under way at once, each for another tenant
_MAX_FORGOTTEN = 50  # records that one transaction deletes, to stay within etcd's limits
_LONGEST_WAIT = 60  # seconds between two rounds, in case the clock is stepped
_SHORTEST_WAIT = 0.2  # seconds between two rounds, since each goes through all chains
_STORE_RETRY_SECONDS = 1
_WATCHED_KINDS = ("pool", "members", "hosts", "chains", "reports", CERTIFICATES)


async def _run_order(order: Order) -> Outcome:
    """Runs order.py, and kills it if this is cancelled. Raises Problem if it gives no outcome."""
    command = (sys.executable, "-Pm", f"{__package__}.order")
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True
        )
    except (OSError, RuntimeError) as error:  # RuntimeError: asyncio could not start a thread
        raise Problem(f"cannot start the ACME client: {error}") from None
    try:
        output, errors = await process.communicate(json.dumps(order).encode())
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
    if process.returncode == -signal.SIGALRM:
        raise Problem("the certificate authority did not answer in time")
    if process.returncode:
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise Problem(f"the ACME client ended with status {process.returncode}. {last_line}")
    outcome: Outcome = json.loads(output)
    return outcome


class Issuer:
    """Runs on every host that has `acme`, and acts only on `acme_records.ordering_host`."""

    def __init__(
        self, store: Store, vault: Vault, host: str, acme: settings.Acme, gate: Gate
    ) -> None:
        self._gate = gate  # each order passes it
        self._store = store
        self._vault = vault
        self._host = host
        self._acme = acme
        self._under_way: dict[str, str] = {}  # by tenant, the name of the record being ordered
        self._wakeup = asyncio.Event()
        store.listeners.append(self._on_change)

    def _on_change(self, kind: str, _name: str) -> None:
        if kind in _WATCHED_KINDS:
            self._wakeup.set()

    def _is_in_charge(self) -> bool:
        values = self._store.values
        chosen = acme_records.ordering_host(values["members"], values["hosts"])
        return not self._store.problem and chosen == self._host

    def _next_order(self, record: Certificate | None) -> float:
        other_hosts = self._store.values["hosts"].keys() - {self._host}
        return schedule.next_order(record, self._acme.directory, other_hosts)

    def _is_served(self, name: str, chain: Chain) -> bool:
        """Whether a host serves the chain, and so can answer a challenge."""
        reports = (self._store.get("reports", f"{name}/{host}") for host in chain["seats"])
        return any(report and not report["error"] for report in reports)

    def _requests(self) -> dict[str, Request]:
        """What may be ordered at present, by the name of its record."""
        requests = {}
        for name, chain in self._store.values["chains"].items():
            request = chain["current"] and chain["current"]["needs"].get("acme")
            if request and self._is_served(name, chain):
                record_name = acme_records.certificate_name(_tenant(name), request["domains"])
                record = self._store.get(CERTIFICATES, record_name)
                # A retry waits for a rollout, which may be what mends the failure.
                if not (chain["target"] and record and record.get("failures")):
                    requests[record_name] = request
        return requests

    async def _forget_unused(self) -> None:
        records = self._store.values[CERTIFICATES]
        unused = {name: each for name, each in records.items() if acme_records.is_readable(each)}
        for name, chain in self._store.values["chains"].items():
            for release in (chain["current"], chain["target"]):
                if request := release and release["needs"].get("acme"):
                    tenant, domains = _tenant(name), request["domains"]
                    unused.pop(acme_records.certificate_name(tenant, domains), None)
                    if served := acme_records.best_issued(records, tenant, domains):
                        unused.pop(served["record"], None)
        transaction = Transaction(self._store)
        for name in schedule.to_forget(unused, time.time())[:_MAX_FORGOTTEN]:
            transaction.put(CERTIFICATES, name, None)
        await transaction.commit()

    async def _claim(self, name: str, request: Request) -> Account | None:
        """Records that this host orders, and returns the account. None if it is not to order."""
        transaction = Transaction(self._store)
        before = transaction.get(CERTIFICATES, name)
        account: Account | None = transaction.get(ACCOUNTS, _tenant(name))
        now = time.time()
        if self._next_order(before) > now:
            return None
        record = schedule.begun(before, request["domains"], self._acme.directory, self._host, now)
        if not account or not acme_records.is_readable(account):
            error = "the tenant's account is missing, or is newer than this edgectl"
            refusal: Failure | None = Failure(error=error, retry_after=0)
        elif not (refusal := schedule.over_limit(account["orders"], now)):
            orders = [*account["orders"], now][-schedule.MAX_HOURLY_ORDERS :]
            transaction.put(ACCOUNTS, _tenant(name), {**account, "orders": orders})
        transaction.put(
            CERTIFICATES, name, schedule.failed(record, refusal, now) if refusal else record
        )
        return account if await transaction.commit() and not refusal else None

    async def _order(self, name: str, request: Request, account: Account) -> Outcome:
        acme = self._acme
        try:
            external = None
            if given := acme.external_account:
                key = await asyncio.to_thread(given.read_key)
                external = ExternalAccount(key_id=given.key_id, key=key)
            order = Order(
                directory=acme.directory,
                ca=str(acme.ca) if acme.ca else None,
                external_account=external,
                account_key=open_account_key(self._vault, _tenant(name), account),
                email=request["email"],
                domains=request["domains"],
            )
            return await _run_order(order)
        except Problem as error:
            return Outcome(failure=Failure(error=str(error), retry_after=0))

    def _seal(self, name: str, success: Success) -> Issued:
        pair = {
            acme_settings.CERTIFICATE: success["certificate"],
            acme_settings.KEY: success["key"],
        }
        return Issued(
            id=os.urandom(8).hex(),
            record=name,
            sealed=self._vault.seal(f"a certificate of {_tenant(name)}", pair),
            directory=self._acme.directory,
            issuer=success["issuer"],
            received=time.time(),
            expires=success["expires"],
        )

    async def _record(self, name: str, outcome: Outcome) -> None:
        """Stores the outcome, and waits for the store if need be: a certificate is scarce."""
        issued = self._seal(name, outcome["success"]) if "success" in outcome else None

        def edit(transaction: Transaction) -> None:
            record: Certificate | None = transaction.get(CERTIFICATES, name)
            if not record or not acme_records.is_readable(record):
                return
            if issued:
                transaction.put(CERTIFICATES, name, schedule.succeeded(record, issued))
            elif record["ordering"] == self._host:  # or else another host has taken over
                after = schedule.failed(record, outcome["failure"], time.time())
                transaction.put(CERTIFICATES, name, after)

        while True:
            try:
                return await self._store.transact(edit)
            except Problem as error:
                log_sparingly("error", "cannot record an order's outcome", error=str(error))
                await asyncio.sleep(_STORE_RETRY_SECONDS)

    async def _renew(self, name: str, request: Request) -> None:
        """One order's task."""
        about = {"tenant": _tenant(name), "domains": request["domains"]}
        try:
            if not (account := await self._claim(name, request)):
                return
            log("info", "ordering a certificate", **about, directory=self._acme.directory)
            outcome = await self._order(name, request, account)
            if success := outcome.get("success"):
                log("info", "got a certificate", **about, expires=timestamp(success["expires"]))
            else:
                log("error", "cannot get a certificate", **about, error=outcome["failure"]["error"])
            await self._record(name, outcome)
        except Problem as error:
            log_sparingly("error", "cannot record an order", error=str(error))
            await asyncio.sleep(_STORE_RETRY_SECONDS)
        finally:
            del self._under_way[_tenant(name)]
            self._wakeup.set()

    async def _renew_past_gate(self, name: str, request: Request) -> None:
        async with self._gate.passing(f"the order of a certificate for {request['domains'][0]}"):
            await self._renew(name, request)

    def _start_due(self, tasks: asyncio.TaskGroup) -> float:
        """Starts the orders that are due and have room. Returns the seconds until the next."""
        requests = self._requests()
        times = {name: self._next_order(self._store.get(CERTIFICATES, name)) for name in requests}
        now = time.time()

        def last_order(name: str) -> list[float]:
            """A sort key that lets tenants take turns."""
            account = self._store.get(ACCOUNTS, _tenant(name)) or {}
            return list(account.get("orders", [])[-1:])

        due = sorted((name for name in times if times[name] <= now), key=times.__getitem__)
        for name in sorted(due, key=last_order):
            if len(self._under_way) < _MAX_ORDERS and _tenant(name) not in self._under_way:
                self._under_way[_tenant(name)] = name
                tasks.create_task(self._renew_past_gate(name, requests[name]))
        return min([_LONGEST_WAIT, *(when - now for when in times.values() if when > now)])

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._wakeup.clear()
                wait: float = _LONGEST_WAIT
                if self._is_in_charge():
                    wait = self._start_due(tasks)
                    with suppress(Problem):  # the next round tries again
                        await self._forget_unused()
                with suppress(TimeoutError):
                    async with asyncio.timeout(wait):
                        await self._wakeup.wait()
                await asyncio.sleep(_SHORTEST_WAIT)


def _tenant(name: str) -> str:
    """The tenant in the name of a chain or of a certificate's record."""
    return name.partition("/")[0]
