"""Listings in pages. A page's token is the place of its last item, so none is seen twice."""

from collections.abc import Callable, Iterable
from typing import Literal, TypeVar

from pydantic import Field
from starlette.responses import JSONResponse, Response

from agentenv.integrations.e2b.routes.bodies import Body

_Item = TypeVar("_Item")


class Page(Body):
    limit: int = Field(100, ge=1, le=1000)
    next_token: str = ""
    order: Literal["asc", "desc"] = "desc"


def paged(
    page: Page, items: Iterable[tuple[float, str, _Item]], as_json: Callable[[_Item], object]
) -> Response:
    """Each item comes with its time and its id."""
    by_place = {f"{time:017.6f}-{item_id}": item for time, item_id, item in items}
    places = sorted(by_place, reverse=(is_newest_first := page.order == "desc"))
    if last := page.next_token:
        places = [place for place in places if (place < last if is_newest_first else place > last)]
    headers = {"X-Next-Token": places[page.limit - 1]} if len(places) > page.limit else {}
    return JSONResponse([as_json(by_place[place]) for place in places[: page.limit]], 200, headers)
