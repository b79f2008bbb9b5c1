"""What a save stores, and what a load refuses."""

import dataclasses
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import agentenv
from agentenv._host import object_store
from agentenv.machines import base
from tests.support import AMPLE, write_files

MIB = 1 << 20


def packs_of(folder):
    return {path.name: path.stat().st_size for path in folder.glob("packs/*")}


def added_by_save(envs, folder):
    before = packs_of(folder)
    envs.save(folder)
    return sum(size for name, size in packs_of(folder).items() if name not in before)


def noise(name, size):
    return f"head -c {size} /dev/urandom >{name}"


@pytest.fixture
def envs(closing):
    """On `namespace`, with something to lose."""
    options = {"backend": "namespace", "step_timeout": AMPLE, "warm_spares": False}
    envs = closing(agentenv.make_vec("Terminal-v0", 2, tasks=[agentenv.Task("")], **options))
    envs.reset()
    envs.step(["x=a", "x=b"])
    return envs


def is_unharmed(envs):
    return envs.step(["echo $x"] * 2)[0] == ("a\n", "b\n")


@pytest.mark.slow_when_emulated
def test_a_save_stores_only_what_has_changed(make_env, backend, tmp_path):
    env = make_env(warm_spares=False)
    env.reset()
    many = "mkdir many; head -c 4M /dev/urandom | split -b 8K -a 3 - many/"
    env.step(f"{noise('large', '16M')}; {many}")
    assert added_by_save(env, tmp_path) > 20 * MIB
    assert added_by_save(env, tmp_path) < 2048

    edit = "echo x | dd of=large bs=1 seek=5M conv=notrunc; echo more >>many/aab; echo new >a"
    env.step(edit)
    assert added_by_save(env, tmp_path) < (3 if backend == "namespace" else 8) * MIB
    env.sandbox.write("b", "through the sandbox")
    env.save(tmp_path)
    describe = "cat large many/* a b | cksum"
    expected = env.step(describe)[0]
    env.load(tmp_path)
    assert env.step(describe)[0] == expected


@pytest.mark.heavy_when_emulated
def test_an_idle_machine_is_not_captured_again_but_a_busy_one_is(make_env, tmp_path, monkeypatch):
    captures, make = [], base.Capture.__new__
    monkeypatch.setattr(
        base.Capture, "__new__", lambda *a, **k: captures.append(1) or make(*a, **k)
    )
    env = make_env(warm_spares=False)
    env.reset()
    for folder in ("first", "second"):
        env.save(tmp_path / folder)
    assert len(captures) == 1
    env.load(tmp_path / "second")
    env.step("sleep 999 &")
    env.save(tmp_path), env.save(tmp_path)
    assert len(captures) == 3


@pytest.mark.heavy_when_emulated
def test_saves_and_forks_in_any_order_lose_no_change(make_envs, tmp_path):
    envs = make_envs(2, warm_spares=False)
    envs.reset()
    for number, call in enumerate("ssfsssffs"):
        envs.step([f"x+={number}; echo {number} >>file", "true"])
        envs.save(tmp_path, [0]) if call == "s" else envs.fork(0, [1])
    assert envs.step(["true", "echo $x $(<file)"])[0][1] == "01234567 0 1 2 3 4 5 6 7\n"
    envs.load(tmp_path, [0])
    assert envs.step(["echo $x $(<file)", "true"])[0][0] == "012345678 0 1 2 3 4 5 6 7 8\n"


def test_what_episodes_have_in_common_is_stored_once(tmp_path):
    task = agentenv.Task("", prepare=noise("/usr/prepared", "8M"), setup=noise("drawn", "4M"))
    options = {"backend": "namespace", "tasks": [task], "group_size": 4, "warm_spares": False}
    with agentenv.make_vec("Terminal-v0", 4, **options) as envs:
        envs.reset()
        expected = envs.step(["cat /usr/prepared drawn | cksum"] * 4)[0]
        assert 12 * MIB < added_by_save(envs, tmp_path) < 13 * MIB
        envs.load(tmp_path)
        assert envs.step(["cat /usr/prepared drawn | cksum"] * 4)[0] == expected


def test_equal_files_that_were_written_at_other_times_are_stored_once(envs, tmp_path):
    data = random.randbytes(4 * MIB)
    for env_id in range(2):
        envs.sandbox(env_id).write("all", data)
    envs.step([f"split -b 8K -a 3 all; touch -d @{time} *" for time in (1, 2)])
    assert 8 * MIB < added_by_save(envs, tmp_path) < 9 * MIB
    envs.load(tmp_path)
    assert envs.step(["stat -c %Y * | uniq"] * 2)[0] == ("1\n", "2\n")


def test_a_save_does_not_grow_with_time(envs, tmp_path):
    for number in range(8):
        envs.step([f"{noise(f'kept-{number}', '200K')}; {noise('replaced', '2M')}", "true"])
        envs.save(tmp_path)
    assert sum(packs_of(tmp_path).values()) < 2 * (2 * MIB + 8 * 200_000)
    envs.load(tmp_path)
    assert envs.step(["cat kept-* | wc -c", "true"])[0][0] == f"{8 * 200 * 1024}\n"


def test_named_saves_share_images_and_nothing_else(tmp_path):
    def play(name):
        with agentenv.make("Terminal-v0", backend="namespace", warm_spares=False) as env:
            env.reset()
            env.step(f"x={name}")
            env.save(tmp_path, name=name)
            env.reset()
            env.load(tmp_path, name=name)
            return env.step("echo $x")[0]

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(play, "abc")) == ["a\n", "b\n", "c\n"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["layers", "named"]
    assert len(list(tmp_path.glob("layers/*"))) == 1


def test_a_host_without_the_image_takes_it_from_the_save(tmp_path, request):
    dockerfile = "FROM agentenv/minimal\nRUN echo $SRANDOM$$ >/built; cat /proc/uptime >>/built\n"
    task = agentenv.Task(
        "",
        image=write_files(tmp_path / "image", {"Dockerfile": dockerfile}) / "Dockerfile",
        artifacts=["/app/copy"],
        verify='test "$(</built)" = "$(</app/copy)"',
    )
    with agentenv.make("Terminal-v0", backend="namespace", tasks=[task]) as env:
        env.reset()
        env.step("cp /built copy")
        env.save(tmp_path / "save")
    request.getfixturevalue("own_cache")
    with agentenv.make("Terminal-v0", tasks=[task], warm_spares=False) as env:
        layer = min(tmp_path.glob("save/layers/*"), key=lambda path: path.stat().st_size)
        sound = layer.read_bytes()
        layer.write_bytes(flipped(sound))
        with pytest.raises(agentenv.SnapshotError, match=f"layers/{layer.name}"):
            env.load(tmp_path / "save")
        layer.write_bytes(sound)
        env.load(tmp_path / "save")
        _, reward, _, _, info = env.step("submit")
        assert (reward, info["error"]) == (1, "")


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize("damage", [flipped, lambda data: data[:-1], lambda data: b"", None])
def test_a_damaged_file_is_refused_by_name_and_can_be_replaced(envs, tmp_path, damage):
    envs.step([noise("file", "1M"), "true"])
    envs.save(sound := tmp_path / "sound")
    for file in [sound / "save.json", *sound.glob("packs/*")]:
        name, copy = file.relative_to(sound), tmp_path / file.name
        shutil.copytree(sound, copy, ignore=shutil.ignore_patterns("layers"))
        (copy / name).write_bytes(damage(file.read_bytes())) if damage else (copy / name).unlink()
        is_gone = file.name == "save.json" and not damage
        with pytest.raises(agentenv.SnapshotError, match="Nothing" if is_gone else str(name)):
            envs.load(copy)
        assert is_unharmed(envs)
        (copy / "layers").symlink_to(sound / "layers")
        envs.save(copy)
        envs.load(copy)
        assert is_unharmed(envs)


@pytest.mark.heavy_when_emulated
def test_a_changed_task_is_refused_by_name(make_envs, tmp_path):
    tests = write_files(tmp_path / "tests", {"check": "true"})
    task = agentenv.Task("", name="mine", tests={"all": tests}, verify="sh /tests/all/check")
    first = make_envs(1, tasks=[task], warm_spares=False)
    first.reset()
    first.save(tmp_path / "save")

    others = [agentenv.Task("", name=f"new-{number}") for number in range(9)]
    grown = make_envs(1, tasks=[*others, dataclasses.replace(task)], warm_spares=False)
    assert grown.load(tmp_path / "save")[1]["task"].tolist() == ["mine"]

    (tests / "check").write_text("false")
    changed = make_envs(1, tasks=[dataclasses.replace(task)], warm_spares=False)
    changed.reset()
    changed.step(["x=kept"])
    with pytest.raises(agentenv.SnapshotError, match="task 'mine' of env 0 has changed"):
        changed.load(tmp_path / "save")
    assert changed.step(["echo $x"])[0] == ("kept\n",)


@pytest.mark.firecracker
def test_the_other_backend_is_refused_by_name(envs, tmp_path):
    envs.save(tmp_path)
    options = {"backend": "firecracker", "tasks": [agentenv.Task("")], "warm_spares": False}
    with (
        agentenv.make_vec("Terminal-v0", 2, **options) as vms,
        pytest.raises(agentenv.SnapshotError, match="backend 'namespace', and this is 'firec"),
    ):
        vms.load(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_envs": 1}, "needs 2 envs, and this has 1"),
        ({"group_size": 2}, "group_size None, and this is 2"),
        ({"max_observation_bytes": 512}, "max_observation_bytes 16384"),
    ],
)
def test_other_options_are_refused_by_name(envs, tmp_path, options, message):
    envs.save(tmp_path)
    options = {"num_envs": 2, "backend": "namespace", "warm_spares": False} | options
    with (
        agentenv.make_vec("Terminal-v0", tasks=[agentenv.Task("")], **options) as other,
        pytest.raises(agentenv.SnapshotError, match=message),
    ):
        other.load(tmp_path)


def test_bad_calls_name_their_cause(envs, tmp_path):
    with pytest.raises(FileNotFoundError, match="Nothing has been saved"):
        envs.load(tmp_path / "none")
    with pytest.raises(agentenv.ArgumentTypeError, match="JSON"):
        envs.save(tmp_path, state=[object(), None])
    with pytest.raises(agentenv.ArgumentError, match="Expected 2 state"):
        envs.save(tmp_path, state=[1])
    with pytest.raises(agentenv.ArgumentError, match="name must be"):
        envs.save(tmp_path, name="../up")
    with pytest.raises(agentenv.ArgumentTypeError, match="url must be"):
        envs.save(None)
    (tmp_path / "file").touch()
    with pytest.raises(agentenv.HostError, match=r"save (to|at) .*/file: "):
        envs.save(tmp_path / "file")
    envs.send(["true"], [1])
    with pytest.raises(agentenv.UsageError, match="Env 1 has a step in flight"):
        envs.save(tmp_path)
    envs.save(tmp_path, [0])
    envs.recv()
    with pytest.raises(FileNotFoundError, match="Env 1 has not been saved"):
        envs.load(tmp_path, [1])
    assert is_unharmed(envs)


def test_a_later_format_is_neither_read_nor_replaced(envs, tmp_path):
    (tmp_path / "save.json").write_text(manifest := json.dumps({"format": 2}))
    for call in (envs.load, envs.save):
        with pytest.raises(agentenv.SnapshotError, match="has format 2, and this release reads 1"):
            call(tmp_path)
    assert (tmp_path / "save.json").read_text() == manifest


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_save_that_fails_at_any_write_leaves_the_last(envs, tmp_path, monkeypatch, error):
    envs.save(tmp_path)
    write, left = object_store.Folder.write, 0

    def write_a_few(*arguments):
        nonlocal left
        if (left := left - 1) < 0:
            raise error
        write(*arguments)

    monkeypatch.setattr(object_store.Folder, "write", write_a_few)
    for allowed in range(4):  # a pack of data, of facts and of indexes, and then the manifest
        envs.step(["x=later; touch file"] * 2)
        left = allowed
        with pytest.raises((agentenv.HostError, KeyboardInterrupt)):
            envs.save(tmp_path)
        assert envs.step(["echo $x"] * 2)[0] == ("later\n",) * 2
        envs.load(tmp_path)
        assert is_unharmed(envs)
    left, orphans = 4, packs_of(tmp_path)
    envs.save(tmp_path)
    assert len(packs_of(tmp_path)) <= 4 < len(orphans)
