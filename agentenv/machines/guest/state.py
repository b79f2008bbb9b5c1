"""What the host remembers of a guest. A snapshot keeps it as JSON, among its facts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from agentenv.machines.guest.profile import Profile
from agentenv.machines.guest.sidecars import Layout


class Service(NamedTuple):
    """A program that runs beside the policy. With no script, it is the sidecar of that name."""

    name: str
    script: str = ""  # starts it, and ends once it is healthy
    timeout: float = 0
    needs: Sequence[str] = ()  # sidecars that must be ready before it starts
    is_job: bool = False  # It counts as ready once it has exited with status 0.


class GuestState(NamedTuple):
    """What the calls so far have made of a guest."""

    profile: Profile = Profile()
    has_shell: bool = False
    read_only: Sequence[str] = ()
    driver: str = ""
    services: tuple[Service, ...] = ()
    layout: Layout = Layout()
    mounts: Sequence[str] = ()  # the paths of other images
    has_name_server: bool = False

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any]) -> Self:
        known = {"has_shell": True} | {name: facts[name] for name in cls._fields if name in facts}
        return cls(**known)._replace(  # type: ignore[arg-type]
            profile=Profile.from_json(facts["profile"]),
            services=tuple(Service(*each) for each in facts.get("services", ())),
            layout=Layout.from_json(facts.get("layout")),
        )
