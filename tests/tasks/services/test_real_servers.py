"""PostgreSQL, Redis and nginx, each in a sidecar."""

from pathlib import Path

import pytest

import agentenv
from agentenv.images import aliases
from agentenv.machines.provisioning import snapshot_cache

SHOP = Path(__file__).with_name("shop")

pytestmark = [pytest.mark.slow, pytest.mark.heavy_when_emulated, pytest.mark.timeout(1800)]


@pytest.fixture
def shop():
    aliases.set_alias("servers", str(SHOP / "servers.toml"))
    return agentenv.load_tasks(SHOP)[0]


def test_it_scores_1_solved_and_0_idle_or_cheated(shop, backend):
    (result,) = agentenv.check([shop], seeds=[0], workers=2, backend=backend)
    assert (result.verdict, result.reasons) == ("sound", [])


def test_a_group_starts_equal_and_its_members_stay_apart(shop, make_envs):
    envs = make_envs(3, tasks=[shop], group_size=3, warm_spares=False)
    look = "psql -Atc 'TABLE prices'; redis-cli -h cache get tea; curl -sf web/tea"
    envs.reset(seed=1)
    (start,) = set(envs.step([look] * 3)[0])
    assert start.endswith("\nstale\n")

    pry = "psql -c \"COPY prices TO '/tmp/x'\"; ls /tmp/x /var/lib/postgresql/data; "
    pry += "grep -lE 'postgres|redis|nginx' /proc/*/comm"
    crash = f"{shop.solution}redis-cli -h cache shutdown nosave"
    outputs = envs.step([shop.solution, f"({pry}) 2>&-", crash])[0]
    assert outputs[1] == "COPY 2\n"
    envs.step([":", "(kill -9 -1)", ":"])
    assert envs.step([look] * 3)[0][1] == start
    _, rewards, _, _, info = envs.step(["submit"] * 3)
    assert (list(rewards), list(info["error"])) == ([1, 0, 0], [""] * 3)

    envs.reset(seed=1)
    assert envs.step([look] * 3)[0][0].endswith("\nstale\n")


def test_a_fork_has_what_the_servers_held(shop, make_envs):
    envs = make_envs(2, tasks=[shop], warm_spares=False)
    envs.reset()
    count = "psql -qAt -c 'CREATE SEQUENCE IF NOT EXISTS s' -c \"SELECT nextval('s')\" 2>&-"
    envs.step([f"{shop.solution}redis-cli -h cache set note kept; {count}", ":"])
    envs.fork(0, [1])
    assert envs.step([f"redis-cli -h cache get note; {count}"] * 2)[0] == ("kept\n2\n",) * 2
    assert list(envs.step(["submit"] * 2)[1]) == [1, 1]


@pytest.mark.parametrize("backend", ["namespace"])
@pytest.mark.parametrize("slots", [0, 1])
def test_a_database_cannot_tell_that_its_files_are_shared(shop, play, slots, monkeypatch):
    first = f"""
        CREATE DATABASE old;
        SELECT pg_create_physical_replication_slot('s') FROM generate_series(1, {slots});
    """
    database = {**shop.services["db"], "command": "postgres -c listen_addresses=*"}
    database |= {"files": {"/docker-entrypoint-initdb.d/a.sql": first}}
    task = agentenv.Task("", image=shop.image, env=shop.env, services={"db": database})
    drop = "SELECT count(pg_drop_replication_slot(slot_name)) FROM pg_replication_slots"
    monkeypatch.setattr(snapshot_cache, "MEMORY_SHARE", 0)  # Later starts are from the disk.
    outputs = [play(task, f"psql -At -c '{drop}' -c 'DROP DATABASE old'")[0] for _ in range(3)]
    assert outputs == [f"{slots}\nDROP DATABASE\n"] * 3


@pytest.mark.parametrize("backend", ["namespace"])
@pytest.mark.parametrize("is_random", [False, True])
def test_a_group_keeps_what_is_in_memory_if_its_data_repeats(shop, make_envs, is_random):
    """We cannot tell this Redis to save, so it stands for any server with state in its memory."""
    settings = "requirepass x\nprotected-mode no\nsave ''\n"
    memory = {"image": "servers", "command": "redis-server /r", "files": {"/r": settings}}
    value = "$SRANDOM" if is_random else "1"
    task = agentenv.Task(
        "",
        image=shop.image,
        env=shop.env,
        services={"db": shop.services["db"], "memory": memory},
        setup="redis-cli -h memory -a x set a b; "
        f'psql -c "UPDATE prices SET item = item || {value}"',
    )
    envs = make_envs(2, tasks=[task], group_size=2, warm_spares=False)
    envs.reset()
    (start,) = set(envs.step(["psql -Atc 'TABLE prices'; redis-cli -h memory -a x get a"] * 2)[0])
    assert is_random or start.endswith("\nb\n")


@pytest.mark.parametrize("backend", ["namespace"])
def test_random_keys_are_equal_in_a_group(shop, make_envs):
    cache = {
        "image": shop.services["cache"]["image"],
        "command": "redis-server --protected-mode no",
    }
    setup = "redis-cli -h cache -n 3 set a $SRANDOM"
    task = agentenv.Task("", image=shop.image, services={"cache": cache}, setup=setup)
    envs = make_envs(2, tasks=[task], group_size=2, warm_spares=False)
    envs.reset()
    (value,) = set(envs.step(["redis-cli -h cache -n 3 get a"] * 2)[0])
    assert value.strip().isdigit()
