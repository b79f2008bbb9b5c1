"""The shop's data. A seed decides all of it."""

import itertools
import random
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

PATH = "/var/lib/shop.sqlite"

_COLOURS = ("Red", "Green", "Blue", "Amber", "White", "Black")
_THINGS = ("kettle", "lamp", "rope", "stool", "vase", "clock")
_SCHEMA = """
CREATE TABLE users (name TEXT PRIMARY KEY, password TEXT);
CREATE TABLE sessions (token TEXT PRIMARY KEY, user TEXT);
CREATE TABLE products (id INTEGER PRIMARY KEY, name TEXT, cents INTEGER, stock INTEGER);
CREATE TABLE carts (token TEXT, product INTEGER, quantity INTEGER, PRIMARY KEY (token, product));
CREATE TABLE orders (
    id INTEGER PRIMARY KEY, user TEXT, product INTEGER, quantity INTEGER, status TEXT
);
CREATE TABLE messages (email TEXT, topic TEXT, body TEXT, wants_reply INTEGER);
"""

OLD_ORDERS = 30


@contextmanager
def transaction(path: str = PATH) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(path)) as db, db:
        db.row_factory = sqlite3.Row
        db.execute("PRAGMA synchronous = OFF")
        yield db


def one(db: sqlite3.Connection, query: str, *values: object) -> Any:
    row = db.execute(query, values).fetchone()
    return row[0] if row else None


def log_in(db: sqlite3.Connection, user: str, password: str, token: str = "") -> str | None:
    if not one(db, "SELECT 1 FROM users WHERE name = ? AND password = ?", user, password):
        return None
    token = token or secrets.token_hex(16)
    db.execute("REPLACE INTO sessions VALUES (?, ?)", (token, user))
    return token


def user_of(db: sqlite3.Connection, token: str) -> str | None:
    user: str | None = one(db, "SELECT user FROM sessions WHERE token = ?", token)
    return user


def fill(db: sqlite3.Connection, draw: random.Random) -> None:
    db.executescript(_SCHEMA)
    users = [f"user{number}" for number in draw.sample(range(100, 1000), 2)]
    for user in users:
        password = "".join(draw.choices("abcdefghkmnpqrst23456789", k=6))
        db.execute("INSERT INTO users VALUES (?, ?)", (user, password))
    names = draw.sample([" ".join(pair) for pair in itertools.product(_COLOURS, _THINGS)], 24)
    for name, cents in zip(names, draw.sample(range(100, 9000), 24), strict=True):
        stock = draw.choice([0, 10, 20, 30])
        db.execute("INSERT INTO products VALUES (NULL, ?, ?, ?)", (name, cents, stock))
    statuses = draw.sample(
        ["pending", "shipped", "shipped", "cancelled", "pending"] * 3, OLD_ORDERS // 2
    )
    for status, user in itertools.product(statuses, users):
        order = user, draw.randint(1, 24), draw.randint(1, 5), status
        db.execute("INSERT INTO orders VALUES (NULL, ?, ?, ?, ?)", order)
