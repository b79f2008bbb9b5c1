"""The shop as web pages."""

import http.cookies
import http.server
import secrets
import sqlite3
import urllib.parse
from html import escape

from .database import log_in, one, transaction, user_of

PORT = 8000
TOPICS = ("Delivery", "Refund", "Repair", "Other")

# Sizes follow the viewport, so that a small screenshot shows the same layout as a large one.
_PAGE = """<!doctype html><html lang=en><meta charset=utf-8><title>{title}</title>
<link rel=icon href=data:,><style>
* {{ box-sizing: border-box; font: inherit }}
body {{ margin: 0; font: min(3.6vh, 3.2vw) sans-serif; color: #1c2430; background: #f4f5f7 }}
nav {{ display: flex; gap: 4vw; align-items: center; height: 12vh; padding: 0 12vw;
       background: #1c2430 }}
nav a {{ color: white }}
main {{ padding: 0 12vw }}
h1 {{ margin: 0; font-size: 150%; font-weight: bold; line-height: 13vh }}
[role=alert] {{ position: absolute; top: 16vh; right: 12vw; color: #b3261e }}
.fields > label {{ display: block; height: 22vh }}
.fields.dense > label {{ height: 15vh }}
.fields > label > :not([type=checkbox]) {{ display: block; width: 100%; height: 66% }}
input, select {{ padding: 0 1vw; border: 2px solid #8a93a3; background: white }}
input:focus {{ background: #ffe58a }}
button {{ padding: 1vh 2vw; border: 0; color: white; background: #1a63d8 }}
.fields > button {{ width: 100%; height: 14vh }}
table {{ width: 100%; border-spacing: 0 1vh }}
td input {{ width: 8vw }}
</style>
<nav><a href=/products>Products</a><a href=/cart>Cart</a><a href=/contact>Contact</a>
<a href=/account>Account</a></nav><main><h1>{title}</h1>{body}</main>"""

_LOGIN = """<form method=post action=/login class=fields>
<label>User<input name=user autocomplete=off></label>
<label>Password<input name=password type=password></label><button>Log in</button></form>"""

_CONTACT = f"""<form method=post class="fields dense">
<label>Email<input name=email type=email required></label>
<label>Topic<select name=topic>{"".join(f"<option>{topic}" for topic in TOPICS)}</select></label>
<label>Message<input name=body required></label>
<label><input name=wants_reply type=checkbox> I want a reply</label><button>Send</button></form>"""

Form = dict[str, str]
Answer = tuple[str, str] | str  # a page's title and body, or where to go instead


def _alert(text: str) -> str:
    return f"<span role=alert>{text}</span>"


def _button(product: sqlite3.Row, verb: str, before: str) -> str:
    return (
        f"<form method=post action=/cart><input type=hidden name=product value={product['id']}>"
        f'{before} <button aria-label="{verb} {escape(product["name"])}">{verb}</button></form>'
    )


class Visit:
    """Each public method answers the method and path of its name."""

    def __init__(self, db: sqlite3.Connection, token: str, form: Form) -> None:
        self._db, self._token, self._form = db, token, form
        self._user = user_of(db, token)

    def get_login(self) -> Answer:
        return "Welcome", _LOGIN

    def post_login(self) -> Answer:
        user, password = self._form.get("user", ""), self._form.get("password", "")
        if log_in(self._db, user, password, self._token):
            return "/account"
        return "Welcome", _alert("Wrong user or password") + _LOGIN

    def get_account(self) -> Answer:
        if not self._user:
            return "/login"
        count = one(self._db, "SELECT count(*) FROM orders WHERE user = ?", self._user)
        return f"Hello, {escape(self._user)}", f"<p>You have placed {count} orders."

    def get_products(self) -> Answer:
        rows = ""
        for product in self._db.execute("SELECT * FROM products ORDER BY name"):
            name = escape(product["name"])
            field = (
                f'<input name=quantity type=number min=1 value=1 aria-label="Quantity of {name}">'
            )
            offer = _button(product, "Add", field) if product["stock"] else "Sold out"
            rows += f"<tr><td>{name}<td>{product['cents'] / 100:.2f}<td>{offer}"
        return "Our products", f"<table>{rows}</table>"

    def _cart(self) -> list[sqlite3.Row]:
        query = "SELECT id, name, quantity FROM carts JOIN products ON id = product WHERE token = ?"
        return self._db.execute(query, [self._token]).fetchall()

    def get_cart(self) -> Answer:
        rows = "".join(
            f"<tr><td>{escape(item['name'])}<td>{item['quantity']}<td>{_button(item, 'Remove', '')}"
            for item in self._cart()
        )
        order = "<form method=post action=/order><button>Place order</button></form>"
        return "Your cart", f"<table>{rows}</table>{order}" if rows else "<p>It is empty."

    def post_cart(self) -> Answer:
        key, quantity = (self._token, self._form.get("product")), self._form.get("quantity")
        if quantity is None:
            self._db.execute("DELETE FROM carts WHERE token = ? AND product = ?", key)
            return "/cart"
        stock = one(self._db, "SELECT stock FROM products WHERE id = ?", key[1]) or 0
        held = (
            one(self._db, "SELECT quantity FROM carts WHERE token = ? AND product = ?", *key) or 0
        )
        if quantity not in map(str, range(1, stock - held + 1)):
            return "Not added", f"<p>Choose a quantity from 1 to {stock - held}."
        self._db.execute("REPLACE INTO carts VALUES (?, ?, ?)", (*key, held + int(quantity)))
        return "/cart"

    def post_order(self) -> Answer:
        if not self._user:
            return "/login"
        for product, _, quantity in self._cart():
            self._db.execute(
                "INSERT INTO orders VALUES (NULL, ?, ?, ?, 'pending')",
                (self._user, product, quantity),
            )
        self._db.execute("DELETE FROM carts WHERE token = ?", [self._token])
        return "/thanks"

    def get_contact(self) -> Answer:
        return "Write to us", _CONTACT

    def post_contact(self) -> Answer:
        message = [self._form.get(name) for name in ("email", "topic", "body")]
        self._db.execute(
            "INSERT INTO messages VALUES (?, ?, ?, ?)", [*message, "wants_reply" in self._form]
        )
        return "/thanks"

    def get_thanks(self) -> Answer:
        return "Thank you", ""


class Handler(http.server.BaseHTTPRequestHandler):
    wbufsize = -1  # one packet for each answer

    def do_GET(self) -> None:
        cookie = http.cookies.SimpleCookie(self.headers.get("Cookie", "")).get("visit")
        token = cookie.value if cookie else secrets.token_hex(16)
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode(errors="replace")
        form = dict(urllib.parse.parse_qsl(sent, keep_blank_values=True))
        name = f"{self.command.lower()}_{self.path.partition('?')[0][1:] or 'products'}"
        with transaction() as db:
            page = getattr(Visit(db, token, form), name, None)
            answer: Answer = page() if page else ("Not found", "")

        self.send_response(303 if isinstance(answer, str) else 200 if page else 404)
        self.send_header("Set-Cookie", f"visit={token}; HttpOnly; Path=/")
        self.send_header(
            *(("Location", answer) if isinstance(answer, str) else ("Content-Type", "text/html"))
        )
        self.end_headers()
        if not isinstance(answer, str):
            self.wfile.write(_PAGE.format(title=answer[0], body=answer[1]).encode())

    do_POST = do_GET  # noqa: N815


if __name__ == "__main__":
    http.server.ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
