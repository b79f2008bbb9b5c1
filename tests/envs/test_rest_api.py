import hashlib
import json
import re
from pathlib import Path

import pytest

import agentenv
from agentenv.envs.common import quoted_in
from agentenv.envs.rest_api import messages
from tests.support import program


def test_text_and_tables_give_the_same_request():
    table = {"method": "post", "path": "/é", "headers": {"X-A": 1}, "body": {"a": "\0"}}
    texts = [
        'POST /é\nX-A: 1\n\n{"a": "\\u0000"}',
        ' post http://any/é HTTP/1.1\r\nX-A:1\r\nContent-Length: 1\n{"a": "\\u0000"}',
    ]
    assert {messages.from_table(table), *map(messages.from_text, texts)} == {
        b"POST /%C3%A9 HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nX-A: 1\r\n"
        b'Content-Length: 15\r\nConnection: close\r\n\r\n{"a": "\\u0000"}'
    }
    with pytest.raises(agentenv.ArgumentError):
        messages.from_table({"path": "/", "headers": {"X-A": "1\r\nX-B: 2"}})


def test_a_response_is_read_as_far_as_it_came():
    chunked = b"HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    chunked += b"2\r\nab\r\n9\r\ncd"
    assert messages.read_response(chunked) == (200, "Transfer-Encoding: chunked\n", "abcd")
    assert messages.read_response(b"\xffnonsense\n") == (0, "", "\ufffdnonsense\n")


@pytest.mark.slow
def test_the_shop_has_logins_pages_checks_and_a_rate_limit(make_family):
    env = make_family("RestAPI-v0", max_episode_steps=None)
    seen, _ = env.reset(seed=0, options={"task": "order"})
    assert "/orders/{id}" in json.loads(seen["body"])["paths"]
    user, password, *_ = quoted_in(seen["goal"])
    token = json.loads(
        env.step(
            {"method": "POST", "path": "/login", "body": {"user": user, "password": password}}
        )[0]["body"]
    )["token"]

    def ask(request, body=""):
        env.step("wait 0.1")
        return env.step(f"{request}\nAuthorization: Bearer {token}\n\n{body}")[0]

    assert env.step("GET /orders")[0]["status"] == 401
    pages = [json.loads(ask(f"GET /products?page={n}")["body"]) for n in (1, 3)]
    assert [(len(page["items"]), page["next_page"]) for page in pages] == [(10, 2), (4, None)]
    bodies = ["{", '{"product": "1"}', '{"product": 1, "quantity": 999}']
    assert [ask("POST /orders", body)["status"] for body in bodies] == [400, 422, 409]
    assert [
        ask(request)["status"] for request in ("GET /orders/2", "PUT /orders", "GET /$(reboot)'")
    ] == [404, 405, 404]
    refused = next(
        seen for _ in range(9999) if (seen := env.step("GET /products")[0])["status"] == 429
    )
    assert "Retry-After: 1\n" in refused["headers"]
    for nonsense in (
        "",
        "echo hi",
        "GET /\nno header",
        "GET /\né: \0\ud800",
        "POST /\n\n" + "x" * 999_999,
    ):
        seen = env.step(nonsense)[0]
        assert (seen["status"], seen["body"].startswith("The request was not sent")) == (0, True)


@pytest.mark.slow
def test_eight_rollouts_that_post_one_order_each_see_only_their_own(make_family):
    envs = make_family("RestAPI-v0", 8)
    goal = envs.reset(seed=0, options={"task": "order", "group_size": 8})[0]["goal"][0]
    login = json.dumps(dict(zip(["user", "password"], quoted_in(goal), strict=False)))
    tokens = [
        json.loads(body)["token"] for body in envs.step([f"POST /login\n\n{login}"] * 8)[0]["body"]
    ]
    products = json.loads(envs.step(["GET /products"] * 8)[0]["body"][0])["items"]
    order = json.dumps(
        {"product": next(each["id"] for each in products if each["stock"]), "quantity": 1}
    )
    envs.step([f"POST /orders\nAuthorization: Bearer {token}\n\n{order}" for token in tokens])
    bodies = envs.step([f"GET /orders?page=2\nAuthorization: Bearer {token}" for token in tokens])[
        0
    ]["body"]
    assert [
        [each["id"] for each in json.loads(body)["items"] if each["id"] > 30] for body in bodies
    ] == [[31]] * 8


@pytest.mark.slow
def test_a_third_partys_server_in_an_image_with_no_http_client(make_family):
    digest = f"sha256:{hashlib.sha256(b'hello').hexdigest()}"
    settings = {"version": "0.1", "storage": {"inmemory": {}}, "http": {"addr": "127.0.0.1:5000"}}
    task = agentenv.Task(
        "Store the blob `hello` in the repository `notes`.",
        image="minimal",
        files={
            "/usr/local/bin/registry": Path(program("docker-registry")),
            "/etc/registry.yml": json.dumps(settings),
        },
        env={"API_PORT": 5000, "OTEL_TRACES_EXPORTER": "none"},
        services={
            "registry": {"command": "registry serve /etc/registry.yml", "health": "tcp 5000"}
        },
        verify=rf"printf 'GET /v2/notes/blobs/{digest} HTTP/1.0\r\n\r\n' "
        "| tcp 5000 | grep -x hello",
    )
    env = make_family("RestAPI-v0", tasks=[task], observe="text")
    assert env.reset()[0].startswith("Store the blob")
    assert env.step("submit")[1] == 0
    env.reset()
    location = re.search(r"Location: (\S+)", env.step("POST /v2/notes/blobs/uploads/")[0])[1]
    assert env.step(f"PUT {location}&digest={digest}\n\nhello")[0].startswith("201\n")
    assert env.step("submit")[1] == 1
