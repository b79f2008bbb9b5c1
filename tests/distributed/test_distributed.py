import collections
import dataclasses
import itertools
import json
import random

import numpy as np
import pytest

import agentenv
from tests.distributed.nodes import TRAINER_IP
from tests.engine.echo import Echo
from tests.support import AMPLE, eventually, guide_code, start_python, write_files
from tests.tasks.services.remote import ON, SERVE
from tests.tasks.steps_task import write_steps_task
from tests.tasks.swe import rows

pytestmark = [pytest.mark.isolated, pytest.mark.filterwarnings("ignore")]

TASK = agentenv.Task("", setup="echo $AGENTENV_SEED >seed", verify='test "$ANSWER" = yes')


@pytest.mark.parametrize(
    "options",
    [
        {"autoreset_mode": "NextStep", "variation": True, "surprises": {"failure": 0.2}},
        {"autoreset_mode": "SameStep"},
        {"autoreset_mode": "Disabled", "obs_type": "array"},
    ],
    ids=lambda options: options["autoreset_mode"],
)
def test_with_the_same_seeds_it_equals_the_local_env(make_remote, closing, options):
    options = {"max_episode_steps": 3, "step_timeout": AMPLE, **options}
    pair = make_remote(6, **options), closing(agentenv.make_vec("Terminal-v0", 6, **options))
    solutions, dice = {t.name: t.solution for t in agentenv.builtin_tasks()}, random.Random(0)

    def both(method, *arguments, **keywords):
        remote, local = (getattr(envs, method)(*arguments, **keywords) for envs in pair)
        np.testing.assert_equal(remote, local)
        return local

    info, rewards = both("reset", seed=5, options={"group_size": 2})[1], 0
    assert len(set(pair[0].nodes)) == 2
    both("fork", 0, [3, 5])
    for _ in range(12):
        actions = [dice.choice(["ls", "echo $TZ; false", solutions[name]]) for name in info["task"]]
        _, reward, terminated, truncated, info = both("step", actions)
        rewards += reward.sum()
        if options["autoreset_mode"] == "Disabled" and (over := terminated | truncated).any():
            both("reset", options={"reset_mask": over})
    assert rewards > 0


@pytest.mark.timeout(1500)
def test_rows_and_their_parsers_reach_the_nodes(make_remote, nodes):
    path = nodes.private / "rows.jsonl"
    path.write_text(json.dumps(rows.rebench(rows.image(nodes.private / "image"))))
    envs = make_remote(2, tasks=agentenv.load_tasks(path, parsers=rows))
    envs.reset()
    _, rewards, _, _, info = envs.step([f"{rows.MEND}; submit", "submit"])
    assert (rewards.tolist(), list(info["error"])) == ([1, 0], ["", ""])
    assert ["float(len" in patch for patch in info["patch"]] == [True, False]


def test_recv_does_not_wait_for_the_slow_and_a_reset_drops_them(make_remote):
    envs = make_remote(4, tasks=[TASK], step_timeout=9999)
    envs.reset(seed=0)
    envs.send(["sleep 999", "sleep 999"], [0, 1])
    assert len(envs.recv(2, timeout=0.2)[0]) == 0
    for row in (2, 3, 2):
        envs.send(["cat seed"], [row])
        assert envs.recv()[0] == (f"{row}\n",)
    with pytest.raises(agentenv.UsageError, match="in flight"):
        envs.send(["ls"], [0])
    with pytest.raises(agentenv.ArgumentTypeError, match="str"):
        envs.send(["ls", 5], [2, 3])
    envs.reset(seed=10)
    assert envs.step(["cat seed"] * 4)[0] == ("10\n", "11\n", "12\n", "13\n")


def test_images_and_tasks_reach_each_node_once(make_remote, nodes, monkeypatch):
    from agentenv.distributed.node_client import NodeClient

    files = {
        "good/task.toml": 'instruction = ""\nimage = "./image/"\nverify = "/tests/check"\n'
        'files = { data = { from = "data" } }\ntests = { check = { from = "check" } }',
        "good/image/Dockerfile": "FROM agentenv/minimal\nRUN echo built >/mark",
        "good/data/a b": "shipped\n",
        "good/check": '#!/bin/sh\ntest "$ANSWER" = "built shipped"',
    }
    folder, sent, ask = (
        write_files(nodes.private / "tasks", files),
        collections.Counter(),
        NodeClient.ask,
    )

    def counting(client, method, *arguments):
        sent[client.node_id, method, arguments[:1]] += 1
        return ask(client, method, *arguments)

    def layers():
        return {node: len(list(at.glob("images-2/layers/*"))) for node, at in nodes.caches.items()}

    make_remote(4, tasks=[TASK]).reset()  # It brings the base.
    before = layers()
    monkeypatch.setattr(NodeClient, "ask", counting)
    envs = make_remote(4, tasks=folder, autoreset_mode="SameStep")
    envs.reset()
    for _ in range(3):
        assert envs.step(["submit $(cat /mark data/*)"] * 4)[1].tolist() == [1] * 4
    assert {count for key, count in sent.items() if key[1] in ("unpack", "add_task")} == {1}
    assert {layers()[node] - before[node] for node in envs.nodes} == {1}

    sent.clear()
    make_remote(4, tasks=folder).reset()
    assert not any(method == "receive_layer" for _, method, _ in sent)
    write_files(folder, {"good/image/Dockerfile": "FROM agentenv/minimal\nRUN echo other >/mark"})
    (others := make_remote(4, tasks=folder)).reset()
    assert others.step(["cat /mark"] * 4)[0] == ("other\n",) * 4
    # Each node gets the one new layer: a part, and its end.
    assert [count for key, count in sent.items() if key[1] == "receive_layer"] == [2, 2]
    with pytest.raises(agentenv.TaskError, match="oh no"):
        envs.reset(options={"task": agentenv.Task("", setup="echo oh no; false")})


def test_a_harbor_tasks_later_steps_reach_the_node(make_remote, nodes):
    (task,) = agentenv.load_tasks(write_steps_task(nodes.private / "steps"))
    envs = make_remote(1, tasks=[task])
    envs.reset()
    assert [envs.step([action])[1][0] for action in task.solution("")] == [0, 0, 2.5 / 3]


def test_each_rank_takes_its_share_with_its_limits(nodes, closing):
    from agentenv.distributed import DistributedEnvManager

    configs = [
        {"env_id": f"worker-{n}", "vm_config": {"cpu_limit": 1, "mem_limit": f"{128 + 64 * n}MiB"}}
        for n in range(5)
    ]
    manager = DistributedEnvManager(world_size=2)
    envs = closing(manager.create_environments(configs, rank=1, tasks=[TASK]))
    envs.reset()
    sizes = envs.step(["echo $(($(stat -f -c '%b * %S' /) >> 19))"] * 2)[0]
    assert (envs.names, sizes) == (["worker-1", "worker-3"], ("192\n", "320\n"))
    with pytest.raises(agentenv.ArgumentError, match="2 configs have the env_id 'worker-0'"):
        manager.create_environments(configs[:1] * 2)


def test_the_guides_code(nodes, closing):
    tasks = write_files(nodes.private / "guide", {"only.toml": 'instruction = ""'})
    code = guide_code("scaling.md", 0).replace("path/to/tasks", str(tasks)).replace("1024", "4")
    exec(code + guide_code("scaling.md", 1), names := {"rank": 3})
    assert closing(names["envs"]).names[:2] == ["worker-3", "worker-7"]


def test_nodes_that_are_lacking_are_demanded_of_the_autoscaler(make_remote):
    from ray._private.state import actors

    def pending():
        return sum(actor["State"] == "PENDING_CREATION" for actor in actors().values())

    envs = make_remote(1, min_nodes=4, resources={"CPU": 0.5})
    eventually(lambda: pending() == 2)
    envs.close()
    eventually(lambda: not pending())
    with pytest.raises(agentenv.HostError, match="No node of Ray had"):
        make_remote(1, resources={"CPU": 64}, node_timeout=1)


@pytest.mark.parametrize("mode", ["NextStep", pytest.param("SameStep", marks=pytest.mark.heavy)])
def test_a_lost_node_truncates_only_its_own_episodes_and_a_new_one_is_used(
    make_remote, nodes, mode
):
    envs = make_remote(6, tasks=[TASK], autoreset_mode=mode, step_timeout=9999)
    first = envs.reset(seed=0)[1]["seed"].tolist()
    victim = envs.nodes[0]
    doomed = [row for row, node in enumerate(envs.nodes) if node == victim]
    started, ended, current = list(first), [], dict(enumerate(first))

    envs.send(["sleep 9999"], doomed[:1])  # The others there are between steps.
    nodes.kill(victim)
    newcomer, rounds = nodes.add(), itertools.count()
    envs.send(["submit yes"] * 5, [row for row in range(6) if row != doomed[0]])
    while current or envs._engine.table.pending_count:
        _, rewards, terminated, truncated, info = envs.recv()
        enough = next(rounds) > 20 and envs.nodes.count(newcomer) == 3
        for at, row in enumerate(info["env_id"].tolist()):
            last = info.get("final_info", info)
            if is_over := terminated[at] or truncated[at]:
                assert last["seed"][at] == current.pop(row)
                ended.append((last["seed"][at], rewards[at], last["error"][at]))
            if (mode == "SameStep" or not is_over) and not enough:
                started.append(current.setdefault(row, info["seed"][at]))
            if not enough:
                envs.send(["submit yes"], [row])

    assert sorted(seed for seed, *_ in ended) == sorted(set(started)) == sorted(started)
    lost = {seed: (reward, error) for seed, reward, error in ended if reward != 1}
    assert lost.keys() == {first[row] for row in doomed}
    assert all(not reward and f"{victim[:12]} was lost" in error for reward, error in lost.values())


@pytest.mark.heavy
def test_an_actor_that_dies_on_a_live_node_is_replaced(make_remote):
    import ray

    envs = make_remote(4, tasks=[dataclasses.replace(TASK, name=str(n)) for n in range(50)])
    envs.reset()
    for client in envs._remote._cluster.clients.values():
        ray.kill(client.actor)
    envs.reset(seed=[0, 1000, 2000, 3000])
    assert envs.step(["cat seed"] * 4)[0] == ("0\n", "1000\n", "2000\n", "3000\n")


def test_with_no_cluster_it_starts_ray_and_reports_its_machines(nodes):
    code = """
        import urllib.request, agentenv, agentenv.distributed

        with (
            agentenv.monitor({"metrics": {"port": 0}}) as monitor,
            agentenv.distributed.make_vec("Terminal-v0", 2, warm_spares=False) as envs,
        ):
            envs.reset()
            print(*envs.step(["echo here"] * 2)[0])
            print(urllib.request.urlopen(f"http://127.0.0.1:{monitor.port}").read().decode())
    """
    with start_python(code) as trainer:
        output = trainer.communicate()[0]
    assert "here\n here" in output
    assert "agentenv_machines 2.0" in output


def test_groups_and_forks_keep_a_generated_instruction(make_remote):
    task = agentenv.Task("Say", setup='echo " $SRANDOM" >$INSTRUCTION_FILE', verify="true")
    envs = make_remote(4, tasks=[task], group_size=2, autoreset_mode="SameStep")
    for texts, *_, info in (envs.reset(), envs.step(["submit"] * 4)):
        assert texts[0] == texts[1] != texts[2] == texts[3]
        assert info["group"][0] == info["group"][1] != info["group"][2] == info["group"][3]
    assert len(set(envs.nodes)) == 2
    assert envs.fork(0, [3])[0] == (texts[0],)
    assert envs._buffer._instructions[3] == texts[0]


def test_a_server_is_told_the_ids_that_the_trainer_has(make_remote, closing, tmp_path):
    echo = closing(Echo(tmp_path / "echo", TRAINER_IP))
    envs = make_remote(2, tasks=[TASK], allowed_domains=echo.hosts)
    envs.reset(options={"episode_id": ["a", "b"]})
    assert envs.step([echo.call] * 2)[0] == ("a", "b")
    envs.fork(0, [1])
    assert envs.step([echo.call] * 2)[0] == ("a", envs._engine.episode_id(1)) != ("a", "b")


def test_sidecars_volumes_and_mounts_reach_the_nodes(make_remote, nodes, inetd):
    private = nodes.private
    files = {
        "kit/Dockerfile": "FROM scratch\nCOPY word /",
        "kit/word": "mounted\n",
        "task/task.toml": "schema_version = '1.0'",
        "task/instruction.md": "Work.",
        "task/tests/test.sh": "echo 1 >/logs/verifier/reward.txt",
        "task/environment/Dockerfile": "FROM agentenv/minimal\nRUN echo bound >/unbound",
        "task/environment/word": "bound\n",
        "task/environment/docker-compose.yaml": """
            services:
              a: {build: ., command: [cp, /word, /out], volumes: ["./word:/word", "v:/out"]}
              main:
                depends_on: {a: {condition: service_completed_successfully}}
                volumes: ["v:/in"]
            volumes: {v: }
        """,
    }
    write_files(private, files)
    sidecar = {"image": str(private / "task/environment"), "files": {"/bin/inetd": inetd}}
    ours = agentenv.Task("", services={"a": {**sidecar, "command": SERVE}})
    envs = make_remote(2, mounts={"/opt/kit": private / "kit"})
    envs.reset(options={"task": [ours, *agentenv.load_tasks(private / "task")]})
    outputs = envs.step([ON + "cat /opt/kit/word; on a 'cat /unbound'", "cat /opt/kit/* /in/*"])[0]
    assert outputs == ("mounted\nbound\n",) * 2


def test_calls_return_while_a_build_and_a_set_up_are_stuck(make_remote, nodes):
    folder = write_files(
        nodes.private / "stuck", {"Dockerfile": "FROM agentenv/minimal\nRUN sleep 9999"}
    )
    stuck = [
        agentenv.Task("", image=folder),
        agentenv.Task("", setup="sleep 9999", setup_timeout=9999),
    ]
    envs = make_remote(3, tasks=[TASK])
    envs.async_reset(options={"task": [*stuck, TASK]})
    assert envs.recv()[4]["env_id"].tolist() == [2]
    envs.send(["submit yes"], [2])
    assert envs.recv()[1].tolist() == [1]
    assert len(envs.recv(timeout=0.05)[0]) == 0
    envs.reset(seed=0)
    assert envs.step(["cat seed"] * 3)[0] == ("0\n", "1\n", "2\n")


def test_an_error_in_a_familys_code_on_a_node_reaches_the_trainer(nodes, closing):
    from agentenv import distributed

    def observe(self, step):
        return str(1 / (step.instruction != "Break."))

    agentenv.register(
        "Brittle-v0",
        type("Brittle", (agentenv.Family,), {"observe": observe, "__module__": "__main__"}),
    )
    envs = closing(distributed.make_vec("Brittle-v0", 1, tasks=[TASK]))
    with pytest.raises(ZeroDivisionError):
        envs.reset(options={"task": agentenv.Task("Break.")})
    assert envs.reset()[0] == ("1.0",)
