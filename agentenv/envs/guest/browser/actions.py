"""What a policy can do in a tab, as real input events. It can run no script of its own."""

import re
import time
import urllib.parse
from typing import Any

from ..driving import submit
from .accessibility import find_node
from .devtools import RefusedError
from .tabs import Tabs

Target = int | str | list[float]  # an id, a name, or a point

_MAX_KEYSTROKES = 500
_DRAG_STEPS = 5
_MODIFIERS = {"Alt": 1, "Control": 2, "Ctrl": 2, "Meta": 4, "Shift": 8}
_KEY_CODES = {
    "Backspace": 8,
    "Tab": 9,
    "Enter": 13,
    "Escape": 27,
    " ": 32,
    "PageUp": 33,
    "PageDown": 34,
    "End": 35,
    "Home": 36,
    "ArrowLeft": 37,
    "ArrowUp": 38,
    "ArrowRight": 39,
    "ArrowDown": 40,
    "Delete": 46,
    ",": 188,
    "-": 189,
    ".": 190,
    "/": 191,
}
_SELECT = """function (wanted) {
    const list = this.closest?.("select");
    const option = [...list?.options ?? []].find(o => [o.label.trim(), o.value].includes(wanted));
    if (!option || option.disabled || list.disabled) return false;
    option.selected = !list.multiple || !option.selected;
    for (const name of ["input", "change"]) list.dispatchEvent(new Event(name, {bubbles: true}));
    return true;
}"""


class Actions:
    """Each public method is an action."""

    def __init__(self, tabs: Tabs) -> None:
        self._tabs = tabs

    def _point(self, target: Target) -> dict[str, float]:
        if isinstance(target, list):
            return {axis: at * self._tabs.zoom for axis, at in zip("xy", target, strict=True)}
        node = find_node(self._tabs, target)
        self._tabs.call("DOM.scrollIntoViewIfNeeded", backendNodeId=node)
        if not (quads := self._tabs.call("DOM.getContentQuads", backendNodeId=node)["quads"]):
            raise RefusedError("The element cannot be seen")
        return {"x": sum(quads[0][0::2]) / 4, "y": sum(quads[0][1::2]) / 4}

    def _mouse(
        self, kind: str, point: dict[str, float], *, wait: bool = True, **details: Any
    ) -> None:
        """Events arrive in order, so only the last of an action need be waited for."""
        dispatch = self._tabs.call if wait else self._tabs.send
        dispatch("Input.dispatchMouseEvent", type=kind, **point, **details)

    def click(self, target: Target, times: int = 1) -> None:
        self._mouse("mouseMoved", point := self._point(target), wait=False)
        for count in range(1, times + 1):
            self._mouse("mousePressed", point, wait=False, button="left", clickCount=count)
            self._mouse("mouseReleased", point, button="left", clickCount=count)

    def double_click(self, target: Target) -> None:
        self.click(target, 2)

    def hover(self, target: Target) -> None:
        self._mouse("mouseMoved", self._point(target))

    def drag(self, source: Target, target: Target) -> None:
        self._mouse("mouseMoved", start := self._point(source), wait=False)
        self._mouse("mousePressed", start, button="left", clickCount=1)
        try:
            end = self._point(target)
            for step in range(1, _DRAG_STEPS + 1):
                point = {k: start[k] + (end[k] - start[k]) * step / _DRAG_STEPS for k in "xy"}
                self._mouse("mouseMoved", point, button="left")
        except RefusedError:
            self._mouse("mouseReleased", start, button="left")
            raise
        dragged, self._tabs.dragged = self._tabs.dragged, None
        for kind in ("dragEnter", "dragOver", "drop") if dragged else ():  # HTML's own dragging
            self._tabs.call("Input.dispatchDragEvent", type=kind, data=dragged, **end)
        self._mouse("mouseReleased", end, button="left", clickCount=1)

    def scroll(self, down: float, target: Target | None = None) -> None:
        point = self._point(
            [size / 2 for size in self._tabs.viewport] if target is None else target
        )
        self._mouse("mouseWheel", point, deltaX=0, deltaY=down)
        self._tabs.evaluate(
            "new Promise(go => requestAnimationFrame(() => requestAnimationFrame(go)))"
        )

    def _key(self, key: str, modifiers: int = 0, *, wait: bool = True) -> None:
        code = _KEY_CODES.get(key) or (
            ord(key.upper()) if key.isascii() and key.isalnum() and len(key) == 1 else 0
        )
        if len(key) != 1 and not code:
            raise RefusedError(f"There is no key {key!r}")
        typed = {"Enter": "\r"}.get(key, key if len(key) == 1 else "")
        text = typed if modifiers in (0, _MODIFIERS["Shift"]) else ""
        event = {"key": key, "windowsVirtualKeyCode": code, "modifiers": modifiers}
        self._tabs.send(
            "Input.dispatchKeyEvent", type="keyDown" if text else "rawKeyDown", text=text, **event
        )
        (self._tabs.call if wait else self._tabs.send)(
            "Input.dispatchKeyEvent", type="keyUp", **event
        )

    def press(self, keys: str) -> None:
        *held, key = re.split(r"\+(?=.)", keys)
        if unknown := set(held) - _MODIFIERS.keys():
            raise RefusedError(f"There is no modifier {min(unknown)!r}")
        self._key(" " if key == "Space" else key, sum({_MODIFIERS[name] for name in held}))

    def type(self, text: str, target: Target | None = None) -> None:
        """Into a target, it replaces what was there."""
        if target is not None:
            self.click(target)
            if self._tabs.evaluate("document.activeElement == document.body"):
                raise RefusedError("The target did not take the focus, so nothing was typed")
            self.press("Control+a")
            if not text:
                self.press("Delete")
        if len(text) > _MAX_KEYSTROKES:
            self._tabs.call("Input.insertText", text=text)
            return
        for at, character in enumerate(text, start=1):
            self._key({"\n": "Enter", "\t": "Tab"}.get(character, character), wait=at == len(text))

    def select(self, target: Target, option: str) -> None:
        if isinstance(target, list):
            x, y = map(round, self._point(target).values())
            node = self._tabs.call("DOM.getNodeForLocation", x=x, y=y)["backendNodeId"]
        else:
            node = find_node(self._tabs, target)
        handle = self._tabs.call("DOM.resolveNode", backendNodeId=node)["object"]["objectId"]
        answer = self._tabs.call(
            "Runtime.callFunctionOn",
            objectId=handle,
            functionDeclaration=_SELECT,
            arguments=[{"value": option}],
        )
        if not answer["result"].get("value"):
            raise RefusedError(f"That is no list with the option {option!r}")

    def goto(self, url: str) -> bool:
        """Returns whether the page came."""
        try:
            whole = urllib.parse.urljoin(self._tabs.current.url, url)
        except ValueError as error:
            raise RefusedError(str(error)) from None
        if not whole.startswith(("http://", "https://")):  # above all, no javascript: or file:
            raise RefusedError("Only http and https URLs can be opened")
        answer = self._tabs.call("Page.navigate", url=whole)
        if answer.get("errorText") and not answer.get("isDownload"):
            self._tabs.tell(f"The page did not load: {answer['errorText']}")
            return False
        return True

    def back(self) -> None:
        self._tabs.go_back()

    def wait(self, seconds: float = 0) -> None:
        end = time.monotonic() + seconds
        self._tabs.devtools.wait_until(lambda: False, lambda: end)

    def submit(self, answer: str = "") -> None:
        submit(answer)

    def refuse(self, reason: str) -> None:
        """The host could not read the action."""
        raise RefusedError(reason)
