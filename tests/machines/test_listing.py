"""What two starts of a task are compared by."""

import pytest

import agentenv
from agentenv._host.scheduler import in_thread
from agentenv.engine.vector.single import engine_of
from agentenv.machines.guest.listing import changed_files

SERVICES = {
    "db": {
        "command": """mkdir -p /srv/db/tables /run; cd /srv/db; echo $RANDOM >tables/one
            exec 3>journal 4>/tmp/scratch; echo $$ >/run/db.pid; exec sleep 9999""",
        "health": "test -e /run/db.pid",
    },
    "web": {
        "command": "mkdir -p /srv/www; cd /srv/www; exec 3</srv/www 4>/app/hits; exec sleep 9999",
        "health": "test -e /app/hits",
    },
    "beside_the_policy": {"command": "exec sleep 9999"},
}


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_only_what_services_keep_for_themselves_is_left_out(make_env):
    task = agentenv.Task("", services=SERVICES, setup="touch /srv/www/page /tmp/a b", verify=":")
    env = make_env(tasks=[task], warm_spares=False)
    env.reset()
    every, compared = (
        engine_of(env).run_job(0, lambda m, without=without: in_thread(changed_files, m, without))
        for without in (False, True)
    )
    assert {"/srv/www/page", "/tmp/a", "/app/b"} <= set(compared)
    assert set(every) - set(compared) == {
        *("/srv/db/tables", "/srv/db/tables/one", "/srv/db/journal"),
        *("/tmp/scratch", "/run/db.pid", "/app/hits"),
    }
