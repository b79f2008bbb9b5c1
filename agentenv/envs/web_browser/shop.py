"""The default tasks, on the site in guest/shop, and scripted policies that solve them."""

import functools
from collections.abc import Generator
from typing import Any

from agentenv.envs.common import quoted_in, shop_task
from agentenv.tasks.task import Task

Play = Generator[str, Any, None]

TIME_PENALTY = 0.01


def _login(user: str, password: str) -> str:
    return f'type "User" "{user}"\ntype "Password" "{password}"\nclick "Log in"'


def _add(product: str, quantity: str) -> str:
    return f'click "Products"\ntype "Quantity of {product}" "{quantity}"\nclick "Add {product}"'


def _solve_login(first: Any) -> Play:
    yield _login(*quoted_in(first["goal"]))


def _solve_form(first: Any) -> Play:
    body, email, topic = quoted_in(first["goal"])
    yield f'type "Email" "{email}"\nselect "Topic" "{topic}"\ntype "Message" "{body}"'
    if "Do not" not in first["goal"]:
        yield 'click "I want a reply"'
    yield 'click "Send"'


def _solve_cart(first: Any) -> Play:
    quantity, product, other = quoted_in(first["goal"])
    yield _add(product, quantity)
    yield _add(other, "1")
    yield "submit"


def _solve_order(first: Any) -> Play:
    user, password, quantity, product = quoted_in(first["goal"])
    yield 'click "Account"'
    yield _login(user, password)
    yield _add(product, quantity)
    yield 'click "Place order"'


@functools.cache
def shop_tasks() -> tuple[Task, ...]:
    """Each starts on one page, and ends by itself on another, if it names one."""
    table = [
        ("login", "/login", "/account", _solve_login),
        ("form", "/contact", "/thanks", _solve_form),
        ("cart", "/products", "", _solve_cart),
        ("order", "/products", "/thanks", _solve_order),
    ]
    return tuple(
        shop_task(
            name,
            "site",
            solution,
            setup=f" && browser open http://localhost:8000{start} "
            f"""end-when 'location.pathname == "{end}"'""",
            time_penalty=TIME_PENALTY,
        )
        for name, start, end, solution in table
    )
