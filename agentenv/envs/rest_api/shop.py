"""The default tasks, on the API in guest/shop, and scripted policies that solve them."""

import functools
import json
from collections.abc import Generator
from typing import Any

from agentenv.envs.common import quoted_in, shop_task
from agentenv.tasks.task import Task

Play = Generator[str, Any, Any]


def _ask(request: str, token: str = "", body: object = None) -> Play:
    action = f"{request}\nAuthorization: Bearer {token}\n\n{json.dumps(body) if body else ''}"
    while (seen := (yield action))["status"] == 429:
        yield "wait 0.5"
    return json.loads(seen["body"])


def _log_in(first: Any) -> Play:
    user, password, *_ = quoted_in(first["goal"])
    return (yield from _ask("POST /login", body={"user": user, "password": password}))["token"]


def _list(path: str, token: str) -> Play:
    items: list[Any] = []
    page = 1
    while page:
        answer = yield from _ask(f"GET {path}?page={page}", token)
        items, page = items + answer["items"], answer["next_page"]
    return items


def _solve_order(first: Any) -> Play:
    _, _, quantity, *name = quoted_in(first["goal"])
    token = yield from _log_in(first)
    products = yield from _list("/products", token)
    fitting = [each for each in products if each["stock"] and name in ([], [each["name"]])]
    cheapest = min(fitting, key=lambda each: each["cents"])
    yield from _ask("POST /orders", token, {"product": cheapest["id"], "quantity": int(quantity)})
    yield "submit"


def _solve_cancel(first: Any) -> Play:
    token = yield from _log_in(first)
    for order in (yield from _list("/orders", token)):
        if order["status"] == "pending":
            yield from _ask(f"PATCH /orders/{order['id']}", token, {"status": "cancelled"})
    yield "submit"


def _solve_total(first: Any) -> Play:
    token = yield from _log_in(first)
    products = yield from _list("/products", token)
    orders = yield from _list("/orders", token)
    cents = {product["id"]: product["cents"] for product in products}
    shipped = [order for order in orders if order["status"] == "shipped"]
    yield f"submit {sum(order['quantity'] * cents[order['product']] for order in shipped)}"


@functools.cache
def shop_tasks() -> tuple[Task, ...]:
    solutions = {
        "order": _solve_order,
        "order-cheapest": _solve_order,
        "cancel-pending": _solve_cancel,
        "total-spent": _solve_total,
    }
    instruction = "Use the shop's API, and end with `submit`, or `submit ANSWER` to a question. "
    return tuple(
        shop_task(name, "api", solution, instruction=instruction, env={"API_DOCS": "/openapi.json"})
        for name, solution in solutions.items()
    )
