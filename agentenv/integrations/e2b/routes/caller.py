"""The guest that a request is for, and the user that it acts as."""

import base64
from typing import cast

from starlette.requests import HTTPConnection

from agentenv.integrations.e2b.accounts import User
from agentenv.integrations.e2b.errors import ApiError
from agentenv.integrations.e2b.guest import Guest

GUEST = "agentenv.guest"  # its key in the scope


def guest_of(request: HTTPConnection) -> Guest:
    return cast(Guest, request.scope[GUEST])


async def user_of(request: HTTPConnection) -> User:
    """Calls name it as a login with no password, and file transfers in their query."""
    try:
        scheme, _, login = request.headers.get("authorization", "").partition(" ")
        name = base64.b64decode(login).decode().removesuffix(":") if scheme == "Basic" else ""
    except ValueError:
        raise ApiError(400, "The user's name must be UTF-8, in base64") from None
    return await guest_of(request).user(request.query_params.get("username", name))
