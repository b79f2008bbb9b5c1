"""The shop as a REST API, which openapi.json describes."""

import http.server
import json
import re
import sqlite3
import time
import urllib.parse
from pathlib import Path
from typing import Any

from .database import log_in, one, transaction, user_of

PORT = 8000
PAGE_SIZE = 10
BURST, REQUESTS_PER_SECOND = 10, 10

Answer = tuple[int, Any]


class ApiError(Exception):
    """Its arguments are a status and a message."""


def _field(body: Any, name: str, kind: type) -> Any:
    value: Any = body.get(name) if isinstance(body, dict) else None
    if type(value) not in [kind]:
        raise ApiError(422, f"{name} must be {'a string' if kind is str else 'an integer'}")
    if kind is int and not 0 < value < 1000:
        raise ApiError(422, f"{name} must be from 1 to 999")
    return value.encode(errors="replace").decode() if kind is str else value


class Request:
    def __init__(
        self, db: sqlite3.Connection, token: str, query: dict[str, str], body: Any
    ) -> None:
        self._db, self._token, self._query, self._body = db, token, query, body

    def _user(self) -> str:
        if not (user := user_of(self._db, self._token)):
            raise ApiError(401, "Send the header Authorization: Bearer TOKEN, from POST /login")
        return user

    def _page(self, query: str, *values: object) -> Answer:
        if not re.fullmatch("[1-9][0-9]{0,5}", page := self._query.get("page", "1")):
            raise ApiError(422, "page must be a whole number from 1")
        rows = [dict(row) for row in self._db.execute(query, values)][(int(page) - 1) * PAGE_SIZE :]
        return 200, {
            "items": rows[:PAGE_SIZE],
            "next_page": int(page) + 1 if rows[PAGE_SIZE:] else None,
        }

    def describe(self) -> Answer:
        return 200, json.loads(Path(__file__).with_name("openapi.json").read_text())

    def log_in(self) -> Answer:
        user, password = _field(self._body, "user", str), _field(self._body, "password", str)
        if not (token := log_in(self._db, user, password)):
            raise ApiError(401, "Wrong user or password")
        return 200, {"token": token}

    def list_products(self) -> Answer:
        return self._page("SELECT * FROM products")

    def list_orders(self) -> Answer:
        return self._page("SELECT * FROM orders WHERE user = ?", self._user())

    def get_order(self, id_: int | str) -> Answer:
        query = "SELECT * FROM orders WHERE id = ? AND user = ?"
        if not (order := self._db.execute(query, (id_, self._user())).fetchone()):
            raise ApiError(404, "You have no such order")
        return 200, dict(order)

    def place_order(self) -> Answer:
        user = self._user()
        product, quantity = _field(self._body, "product", int), _field(self._body, "quantity", int)
        if (stock := one(self._db, "SELECT stock FROM products WHERE id = ?", product)) is None:
            raise ApiError(422, "There is no such product")
        if quantity > stock:
            raise ApiError(409, f"Only {stock} are in stock")
        self._db.execute("UPDATE products SET stock = stock - ? WHERE id = ?", (quantity, product))
        added = self._db.execute(
            "INSERT INTO orders VALUES (NULL, ?, ?, ?, 'pending')", (user, product, quantity)
        )
        return 201, self.get_order(added.lastrowid or 0)[1]

    def cancel_order(self, id_: str) -> Answer:
        order = self.get_order(id_)[1]
        if _field(self._body, "status", str) != "cancelled":
            raise ApiError(422, 'status can only be set to "cancelled"')
        if order["status"] != "pending":
            raise ApiError(409, f"The order is already {order['status']}")
        self._db.execute("UPDATE orders SET status = 'cancelled' WHERE id = ?", [id_])
        return self.get_order(id_)


_ROUTES: dict[str, dict[str, Any]] = {
    r"/openapi\.json": {"GET": Request.describe},
    "/login": {"POST": Request.log_in},
    "/products": {"GET": Request.list_products},
    "/orders": {"GET": Request.list_orders, "POST": Request.place_order},
    "/orders/([0-9]{1,9})": {"GET": Request.get_order, "PATCH": Request.cancel_order},
}


class Handler(http.server.BaseHTTPRequestHandler):
    wbufsize = -1  # one packet for each answer
    _busy_until = 0.0  # when the allowance will be whole again

    def _answer(self, sent: bytes) -> Answer:
        now = time.monotonic()
        if Handler._busy_until - now > (BURST - 1) / REQUESTS_PER_SECOND:
            raise ApiError(429, "Too many requests: wait a second")
        Handler._busy_until = max(Handler._busy_until, now) + 1 / REQUESTS_PER_SECOND
        try:
            body = json.loads(sent or b"null")
        except (ValueError, RecursionError):
            raise ApiError(400, "The body is not JSON") from None

        path, _, query = self.path.partition("?")
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        for pattern, methods in _ROUTES.items():
            if match := re.fullmatch(pattern, path):
                if self.command not in methods:
                    raise ApiError(405, f"Use {' or '.join(methods)}")
                with transaction() as db:
                    request = Request(db, token, dict(urllib.parse.parse_qsl(query)), body)
                    answer: Answer = methods[self.command](request, *match.groups())
                    return answer
        raise ApiError(404, "There is no such path: see /openapi.json")

    def do_GET(self) -> None:
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            status, content = self._answer(sent)
        except ApiError as error:
            status, content = error.args[0], {"error": error.args[1]}
        self.send_response_only(status)  # with no date, so that an episode can be repeated
        self.send_header("Content-Type", "application/json")
        if status == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET  # noqa: N815


if __name__ == "__main__":
    http.server.HTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
