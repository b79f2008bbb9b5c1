"""Commands for variation and surprises. The host sends them, and no action stands for one."""

from .actions import Actions

_OFFERS = ("This site uses cookies.", "Join our newsletter!", "How are we doing?")
_POP_UP = """{{
    const box = document.createElement("dialog"), close = document.createElement("button");
    close.textContent = "Close";
    close.onclick = box.onclose = () => box.remove();
    box.append({text!r}, document.createElement("p"), close);
    document.documentElement.append(box);
    box.showModal();
}}"""


class RandomizedActions(Actions):
    def emulate(self, locale: str, time_zone: str, zoom: float) -> None:
        tabs = self._tabs
        tabs.zoom = zoom
        if time_zone:
            tabs.overrides["Emulation.setTimezoneOverride"] = {"timezoneId": time_zone}
        if locale:
            agent = tabs.devtools.call("", "Browser.getVersion")["userAgent"]
            tabs.overrides |= {
                "Emulation.setLocaleOverride": {"locale": locale},
                "Emulation.setUserAgentOverride": {"userAgent": agent, "acceptLanguage": locale},
            }
        tabs.apply_overrides()

    def pop_up(self, throw: float) -> None:
        self._tabs.evaluate(_POP_UP.format(text=_OFFERS[int(throw * len(_OFFERS))]))

    def fail_next_page(self, status: int, phrase: str) -> None:
        self._tabs.next_error = status, phrase
        self._tabs.call("Fetch.enable", patterns=[{"resourceType": "Document"}])
