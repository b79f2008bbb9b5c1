"""The accessibility tree as text, with ids that last until the page is replaced."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from .devtools import RefusedError, Table
from .tabs import Tabs

_MAX_FRAMES = 16
_MAX_INDENT = 20
_NAMELESS_ROLES = ("generic", "none", "paragraph", "LabelText", "MenuListPopup")
_NAMED_BY_CONTENT = [
    "button",
    "link",
    "heading",
    "cell",
    "LayoutTableCell",
    "gridcell",
    "columnheader",
    "rowheader",
    "option",
    "tab",
    "menuitem",
    "treeitem",
    "textbox",
    "searchbox",
    "spinbutton",
    "combobox",
]
_STATES = ("checked", "selected", "expanded", "disabled", "required", "focused")


class Element(NamedTuple):
    depth: int
    node: int  # Chromium's id
    role: str
    name: str
    details: str


def read_elements(tabs: Tabs) -> list[Element]:
    frames_left = _MAX_FRAMES

    def read_frame(frame: str, top: int) -> Iterator[Element]:
        nonlocal frames_left
        nodes = tabs.call("Accessibility.getFullAXTree", frameId=frame)["nodes"]
        by_id = {node["nodeId"]: node for node in nodes}
        pending = [(node, top, "") for node in nodes[:1]]
        while pending:
            node, depth, said = pending.pop()
            if element := _describe(node, depth, said):
                yield element
                depth, said = depth + 1, _already_said(element, node)
                if element.role == "Iframe" and (frames_left := frames_left - 1) >= 0:
                    with suppress(RefusedError, KeyError):
                        owner = tabs.call("DOM.describeNode", backendNodeId=element.node)["node"]
                        yield from read_frame(owner["frameId"], depth)
            children = [by_id[id_] for id_ in node.get("childIds", ()) if id_ in by_id]
            pending += [(child, depth, said) for child in reversed(children)]

    return list(read_frame(tabs.current.target, 0))


def _value(node: Table, key: str) -> str:
    return " ".join(str(node.get(key, {}).get("value", "")).split())


def _already_said(element: Element, node: Table) -> str:
    """A control's text is its name or its value. A page's title or a region's label is not."""
    return f"{element.name}\n{_value(node, 'value')}" if element.role in _NAMED_BY_CONTENT else ""


def _describe(node: Table, depth: int, said: str) -> Element | None:
    """`said` is what its parent shows already."""
    role, name, value = (_value(node, key) for key in ("role", "name", "value"))
    properties = {each["name"]: each["value"].get("value") for each in node.get("properties", ())}
    is_filler = role in _NAMELESS_ROLES and not name and not properties.get("focusable")
    is_repeat = role == "StaticText" and name in said
    if (
        node["ignored"]
        or "backendDOMNodeId" not in node
        or role in ("InlineTextBox", "LineBreak")
        or is_filler
        or is_repeat
    ):
        return None
    details = [f"value={json.dumps(value, ensure_ascii=False)}"] if value else []
    details += [state for state in _STATES if properties.get(state) not in (None, False, "false")]
    role = {"StaticText": "text", "RootWebArea": "page"}.get(role, role)
    return Element(depth, node["backendDOMNodeId"], role, name, " ".join(details))


def as_text(tabs: Tabs) -> str:
    elements, ids = read_elements(tabs), tabs.current.elements
    lines = []
    for depth, node, role, name, details in elements:
        words = [
            f"[{ids.setdefault(node, len(ids) + 1)}]",
            role,
            name and json.dumps(name, ensure_ascii=False),
            details,
        ]
        lines.append("  " * min(depth, _MAX_INDENT) + " ".join(filter(None, words)) + "\n")
    return "".join(lines)


def find_node(tabs: Tabs, target: int | str) -> int:
    """By id, or else the first of that name. A control goes before the text that labels it."""
    if isinstance(target, int):
        nodes = [node for node, id_ in tabs.current.elements.items() if id_ == target]
    else:
        named = [each for each in read_elements(tabs) if each.name == target]
        passive = ("text", "heading", "page", "cell", "form")
        nodes = [each.node for each in sorted(named, key=lambda each: each.role in passive)]
    if not nodes:
        raise RefusedError(f"The page has no element {json.dumps(target, ensure_ascii=False)}")
    return nodes[0]
