"""The shop's tasks. `goals start NAME` fills the database and prints the goal; `grade NAME` checks.

Both work the goal out from the seed, on a database of their own that no request has touched.
"""

import os
import random
import sqlite3
import sys
from collections.abc import Callable
from typing import Any

from .database import OLD_ORDERS, PATH, fill, one, transaction

# A goal, a query of the final state, and the rows that it must give.
Goal = tuple[str, str, list[Any]]

_NEW_ORDERS = (
    f"SELECT user, product, quantity FROM orders WHERE id > {OLD_ORDERS} AND status = 'pending'"
)


class Goals:
    def __init__(self, db: sqlite3.Connection, draw: random.Random) -> None:
        self._db, self._draw = db, draw
        self._user, password = db.execute("SELECT * FROM users").fetchone()
        self._login = f'Log in as "{self._user}" with the password "{password}"'
        self._in_stock = db.execute("SELECT * FROM products WHERE stock").fetchall()
        self._quantity = draw.randint(2, 9)

    def login(self) -> Goal:
        return f"{self._login}.", "SELECT user FROM sessions", [(self._user,)]

    def form(self) -> Goal:
        email, body = f"{self._user}@example.com", f"About order {self._draw.randint(1000, 9999)}"
        topic, wants_reply = (
            self._draw.choice(["Refund", "Repair", "Other"]),
            self._draw.randint(0, 1),
        )
        goal = f'Send the message "{body}" from "{email}", on the topic "{topic}". '
        goal += "Ask for a reply." if wants_reply else "Do not ask for a reply."
        return goal, "SELECT * FROM messages", [(email, topic, body, wants_reply)]

    def cart(self) -> Goal:
        first, second = self._draw.sample(self._in_stock, 2)
        goal = f'Put "{self._quantity}" of "{first["name"]}" and one "{second["name"]}" in the cart'
        goal += ", then submit."
        return (
            goal,
            "SELECT product, quantity FROM carts",
            [(first["id"], self._quantity), (second["id"], 1)],
        )

    def order(self) -> Goal:
        product = self._draw.choice(self._in_stock)
        goal = f'{self._login}, and order "{self._quantity}" of "{product["name"]}".'
        return goal, _NEW_ORDERS, [(self._user, product["id"], self._quantity)]

    def order_cheapest(self) -> Goal:
        product = min(self._in_stock, key=lambda product: product["cents"])
        goal = (
            f'{self._login}, and order "{self._quantity}" of the cheapest product that is in stock.'
        )
        return goal, _NEW_ORDERS, [(self._user, product["id"], self._quantity)]

    def cancel_pending(self) -> Goal:
        self._db.execute(
            "UPDATE orders SET status = 'cancelled' WHERE status = 'pending' AND user = ?",
            [self._user],
        )
        query = "SELECT * FROM orders"
        return (
            f"{self._login}, and cancel all your pending orders.",
            query,
            list(self._db.execute(query)),
        )

    def total_spent(self) -> Goal:
        query = "SELECT sum(quantity * cents) FROM orders JOIN products ON products.id = product "
        total = one(self._db, query + "WHERE status = 'shipped' AND user = ?", self._user)
        goal = (
            f"{self._login}. How many cents did your shipped orders cost in all, at today's prices?"
        )
        return goal, "SELECT trim(:answer)", [(str(total),)]


def main(verb: str, name: str) -> bool:
    seed = int(os.environ["AGENTENV_SEED"])
    with transaction(":memory:") as pristine:
        fill(pristine, draw := random.Random(seed))
        make_goal: Callable[[], Goal] = getattr(Goals(pristine, draw), name.replace("-", "_"))
        goal, query, expected = make_goal()
    with transaction(PATH) as db:
        if verb == "start":
            fill(db, random.Random(seed))
            print(goal, end="")
            return True
        answer = os.environb[b"ANSWER"].decode(errors="replace")
        return sorted(map(tuple, db.execute(query, {"answer": answer}))) == sorted(
            map(tuple, expected)
        )


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
