"""Turns a task's services and containers into what a guest lays out and starts."""

import dataclasses
import re
import shlex
import signal
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from agentenv._core import NO_NEW_PRIVILEGES
from agentenv._host.frozen import Frozen
from agentenv.errors import TaskError
from agentenv.images.image import Image
from agentenv.machines.base import MachineSpec
from agentenv.machines.guest.pipeline import Pipeline
from agentenv.machines.guest.sidecars import NAME_SERVER, Layout, Sidecar
from agentenv.machines.guest.state import Service
from agentenv.tasks import scripts
from agentenv.tasks.containers import MAIN, Container, Volume
from agentenv.tasks.databases import storage_of
from agentenv.tasks.networks import Networks
from agentenv.tasks.task import Task, conventions_of
from agentenv.tasks.uploads import upload
from agentenv.tasks.volumes import Place, place_of, place_volumes

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NEEDS_A_SHELL = re.compile(r"[\n$`;&|<>(){}?~#]|(?<!=)\*|^\s*(\w+=|(exec|cd|export) )")
_QUOTED = re.compile(r"""'[^']*'|"[^"$`\\]*\"""")
_HOSTS = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n"

# With it, a policy could answer the verifier in a sidecar's name. A Compose file keeps Docker's.
_NET_RAW = 1 << 13


def _declared_container(name: str, declared: Mapping[str, Any], after: list[str]) -> Container:
    command, health = declared.get("command"), declared.get("health")
    if isinstance(command, str):
        try:
            is_plain = not _NEEDS_A_SHELL.search(_QUOTED.sub("", command.strip()))
            command = tuple(shlex.split(command)) if is_plain else ("/bin/sh", "-c", command)
        except ValueError as error:
            raise TaskError(f"The command of the service {name!r}: {error}") from None
    files = declared.get("files", {}).items()
    return Container(
        declared["image"],
        command=command,
        env=declared.get("env", Frozen()),
        user=declared.get("user"),
        depends_on=Frozen((each, "healthy") for each in after),
        health=("/bin/sh", "-c", health) if health else None,
        timeout=declared.get("timeout", scripts.SERVICE_TIMEOUT),
        volumes=tuple(
            Volume(f.encode() if isinstance(f, str) else f, path, is_copy=True) for path, f in files
        ),
    )


def containers_of(task: Task) -> Mapping[str, Container]:
    """In the order of their start. Without `MAIN`, each of the task's services has its own turn."""
    containers = dict(conventions_of(task).containers)
    for name, declared in () if containers else task.services.items():
        if "image" in declared:
            containers[name] = _declared_container(name, declared, [*containers])
    return containers


def sidecar_images(task: Task) -> Frozen[str]:
    return Frozen((name, each.image) for name, each in containers_of(task).items() if name != MAIN)


def neighbours_of(task: Task) -> list[str]:
    """The names and addresses that its policy reaches without leaving the machine."""
    if (containers := {MAIN: Container(), **containers_of(task)}) == {MAIN: Container()}:
        return []
    return Layout(networks=Networks(containers).namespaces()).neighbours


@dataclasses.dataclass(frozen=True)
class LayOut:
    """A set-up step that makes the sidecars' roots, networks and volumes."""

    layout: Layout
    places: tuple[tuple[int, Place], ...]  # each with its owner's number
    hosts: tuple[tuple[str, str], ...]  # each sidecar's host name and /etc/hosts

    @property
    def sources(self) -> list[object]:
        return [place.content for _, place in self.places]

    def __call__(self, guest: Pipeline, seed: int) -> None:
        guest.lay_out(self.layout)
        if self.layout.networks:
            guest.use_name_server()
        for sidecar, (name, hosts) in zip(self.layout.sidecars, self.hosts, strict=True):
            with guest.inside(sidecar.number):
                files = {"hostname": f"{name}\n".encode(), "hosts": hosts.encode()}
                upload(guest, {**files, "resolv.conf": NAME_SERVER}, "/etc")
                guest.make_directories([sidecar.directory])
        for number, place in self.places:
            with guest.inside(number):
                place.fill(guest)


class Services(NamedTuple):
    """All that runs beside a task's policy."""

    lay_out: LayOut | None = None
    databases: tuple[Service, ...] = ()  # They need nothing, and can start again on their files.
    others: tuple[Service, ...] = ()
    read_only: tuple[str, ...] = ()  # the policy's volumes that are so

    @property
    def layout(self) -> Layout:
        return self.lay_out.layout if self.lay_out else Layout()


def services_of(task: Task, machine: MachineSpec) -> Services:
    """With containers, this reads their images."""
    image = machine.image.settings
    plain = {
        name: scripts.service(name, each, image)
        for name, each in task.services.items()
        if "image" not in each and not scripts.idles(each, image)
    }
    if not (containers := containers_of(task)):
        return Services(others=tuple(plain.values()))
    plan = _Plan(containers, machine)
    sidecars = {each.name: each for each in plan.layout.sidecars}
    jobs = {n for c in containers.values() for n, on in c.depends_on.items() if on == "completed"}

    def needs_of(name: str) -> tuple[str, ...]:
        """One that need only have started is waited for too, unless its check could wait for us."""
        waits = containers[name].depends_on.items()
        others = ((each, on) for each, on in waits if each != MAIN)
        return tuple(each for each, on in others if on != "started" or not sidecars[each].health)

    ordered: list[Service] = []
    for name in containers if MAIN in containers else task.services:
        if name in sidecars:
            ordered.append(Service(name, needs=needs_of(name), is_job=name in jobs))
        elif MAIN in containers:
            ordered += (each._replace(needs=needs_of(MAIN)) for each in plain.values())
        elif name in plain:
            before = tuple(each.name for each in ordered if not each.script)
            ordered.append(plain[name]._replace(needs=before))
    databases = [
        each
        for each in ordered
        if not (each.script or each.is_job) and sidecars[each.name].storage.initializer
        if MAIN not in containers or not containers[each.name].depends_on
    ]
    volumes = containers.get(MAIN, Container()).volumes
    return Services(
        LayOut(plan.layout, plan.places, plan.hosts),
        tuple(databases),
        tuple(each for each in ordered if each not in databases),
        tuple(each.target for each in volumes if each.is_read_only),
    )


def _restrictions_of(container: Container) -> int:
    return container.dropped_capabilities | NO_NEW_PRIVILEGES * container.no_new_privileges


class _Plan:
    """Fills in what the containers leave to their images."""

    def __init__(self, containers: Mapping[str, Container], machine: MachineSpec) -> None:
        main = containers.get(MAIN, Container(dropped_capabilities=_NET_RAW))
        self._containers, self._is_compose = {MAIN: main, **containers}, MAIN in containers
        self._numbers = {name: number for number, name in enumerate(self._containers)}
        self._image_numbers = {MAIN: 0, **dict(machine.sidecars)}
        self._images = {name: machine.images[n] for name, n in self._image_numbers.items()}
        self._networks = networks = Networks(self._containers)
        self._places = place_volumes(containers, self._images)

        names = [*self._containers][1:]
        in_memory = (Place(MAIN, each.partition(":")[0], is_emptied=True) for each in main.tmpfs)
        places = sorted([*self._places.values(), *in_memory], key=lambda place: place.path)
        self.places = tuple((self._numbers[place.owner], place) for place in places)
        self.hosts = tuple(map(self._hosts_of, names))
        self.layout = Layout(
            tuple(self._sidecar(name, containers[name], self._images[name]) for name in names),
            networks.namespaces(),
            networks.links(),
            tuple(place.path for place in places if place.owner == MAIN and names),
            _restrictions_of(main),
        )

    def _hosts_of(self, name: str) -> tuple[str, str]:
        host = self._containers[name].hostname or name
        is_linked = any(self._networks.number_of(name) in dict(e) for e in self._networks.links())
        return (
            host,
            f"{_HOSTS}{self._networks.address_of(name) if is_linked else '127.0.0.1'}\t{host}\n",
        )

    def _settings(self, name: str, container: Container) -> Iterator[str]:
        yield f"h{self._hosts_of(name)[0]}"
        for key, value in container.sysctls.items():
            yield f"s{key.replace('.', '/')}={value}"
        mounts: list[tuple[str, Volume | str]] = [v.partition(":")[::2] for v in container.tmpfs]
        mounts += ((volume.target, volume) for volume in container.volumes if not volume.is_copy)
        for path, volume in sorted(mounts, key=lambda each: each[0]):  # parents first
            if isinstance(volume, str):
                options = [each for each in volume.split(",") if not each.endswith("exec")]
                yield f"{'x' if 'exec' in volume.split(',') else 't'}{','.join(options)} {path}"
                continue
            place = place_of(self._places, name, volume)
            yield f"v{self._numbers[place.owner]} {place.path}"
            yield f"{'r' if volume.is_read_only else 'w'}{path}"

    def _sidecar(self, name: str, container: Container, image: Image) -> Sidecar:
        settings, has_entrypoint = image.settings, container.entrypoint is not None
        command = container.command or (() if has_entrypoint else settings.cmd)
        entrypoint = settings.entrypoint if container.entrypoint is None else container.entrypoint
        if not (words := (*entrypoint, *command)):
            raise TaskError(f"The service {name!r} has no command, and neither has its image")
        defaults = {"PATH": _DEFAULT_PATH, "HOSTNAME": self._hosts_of(name)[0]}
        variables = {**defaults, **settings.variables, **container.env}
        storage = storage_of(image, entrypoint, command, variables)
        user = settings.user if container.user is None else container.user
        return Sidecar(
            name=name,
            number=self._numbers[name],
            image=self._image_numbers[name],
            network=self._networks.number_of(name),
            words=words,
            directory=container.workdir or settings.workdir or "/",
            user="" if user in ("root", "0") else user,
            variables=tuple(variables.items()),
            settings=tuple(self._settings(name, container)),
            restrictions=_restrictions_of(container),
            is_read_only=container.is_read_only,
            has_init=container.has_init,
            shm_mib=container.shm_mib,
            restart=container.restart,
            may_exit=self._is_compose,
            max_restarts=container.max_restarts,
            # Its image's STOPSIGNAL. At SIGTERM it would wait for its clients to leave.
            stop_signal=signal.SIGINT.value if storage.postgres_data else container.stop_signal,
            stop_timeout=container.stop_timeout,
            health=settings.healthcheck if container.health is None else container.health,
            probe_timeout=container.probe_timeout,
            timeout=container.timeout,
            storage=storage,
        )
