"""Builds, start commands, tags, and which images a client may name."""

import json

import pytest
from e2b import (
    BuildException,
    Sandbox,
    SandboxException,
    Template,
    wait_for_file,
    wait_for_port,
)

from tests.images.layers import minimal_tar
from tests.images.registries import Repository, running_registry
from tests.support import write_files

pytestmark = pytest.mark.isolated


def test_a_build_takes_every_kind_of_step(server, tmp_path):
    write_files(tmp_path, {"one": "1", "src/a.py": "a", "src/deep/b.py": "b", "src/c.txt": "c"})
    template = (
        Template(file_context_path=tmp_path)
        .from_image("small.invalid/app:1")
        .copy("one", "first")
        .set_envs({"PATH": "/tools:$PATH", "WORD": 'it\'s "$(x)"'})
        .set_user("worker")
        .set_workdir("/work")
        .copy("src/**/*.py", ".", mode=0o700)
        .copy("one", "/tools/", user="root")
        .run_cmd('echo "$(whoami) ${PATH%%:*}" >said')
        .run_cmd("touch /by-root", user="root")
    )
    logs = []
    Template.build(template, "steps", cpu_count=2, memory_mb=256, on_build_logs=logs.append)
    assert [log.message for log in logs].count("USER worker") == 1

    sandbox = Sandbox.create("steps")
    files = "/home/user/first a.py deep/b.py /tools/one /by-root"
    assert sandbox.commands.run(f'cat said; echo "$WORD"; stat -c %U:%a {files}').stdout.split(
        "\n"
    ) == [
        *("worker /tools", 'it\'s "$(x)"'),
        *("user:644", "worker:700", "worker:700", "root:644", "root:644", ""),
    ]
    assert not sandbox.files.exists("/work/c.txt")
    assert (sandbox.get_info().cpu_count, sandbox.get_info().memory_mb) == (2, 256)


def test_a_dockerfile_and_a_template_built_on_it(server, tmp_path):
    dockerfile = "FROM small\nARG A=a\nRUN echo $A >/word\n"
    Template.build(Template(file_context_path=tmp_path).from_dockerfile(dockerfile), "parent")
    Template.build(Template().from_template("parent").run_cmd("cp /word copy"), "child")
    assert Sandbox.create("child").commands.run("whoami; cat ~/copy").stdout == "user\na\n"


def test_a_failed_build_names_its_step_and_leaves_no_template(server):
    with pytest.raises(BuildException, match=r"RUN echo.*status 7:\nwhy"):
        Template.build(Template().from_image("small").run_cmd("echo why; exit 7"), "bad")
    never = Template().from_image("small").set_start_cmd("echo why; exit 8", wait_for_file("/x"))
    with pytest.raises(BuildException, match=r"start command exited with status 8\. why"):
        Template.build(never, "bad")
    assert not Template.exists("bad")
    with pytest.raises(SandboxException, match="does not exist"):
        Sandbox.create("bad")


def test_a_sandbox_is_handed_out_once_its_start_command_is_ready(server):
    serves = "sleep 0.3; exec sudo python3 -m http.server 8123"
    template = Template().from_base_image().run_cmd("rm $(command -v ss)", user="root")
    Template.build(template.set_start_cmd(serves, wait_for_port(8123)), "web")
    (sandbox := Sandbox.create("web")).files.write("word", "served")
    for each in (sandbox, Sandbox.create(sandbox.create_snapshot().snapshot_id)):
        assert each.commands.run("curl -s localhost:8123/word").stdout == "served"
    sandbox.commands.run("sleep 999 &>/dev/null & until pgrep sleep; do :; done")
    with pytest.raises(SandboxException, match=r"are running: sleep\."):
        sandbox.create_snapshot()


def test_tags_choose_among_builds(server):
    def build(word, name):
        return Template.build(Template().from_image("small").run_cmd(f"printf {word} >w"), name)

    old, _ = build("old", "tagged:v1"), build("new", "tagged")
    Template.assign_tags("tagged:v1", ["stable"])
    Template.remove_tags("tagged", ["v1"])
    assert {tag.tag for tag in Template.get_tags("tagged")} == {"default", "stable"}
    assert [Template.exists(f"tagged:{tag}") for tag in ("stable", "v1")] == [True, False]
    names = ("tagged", "tagged:stable", f"tagged:{old.build_id}")
    assert [Sandbox.create(name).files.read("w") for name in names] == ["new", "old", "old"]


def test_builds_that_wait_for_their_client_are_all_kept(server):
    asked = [json.loads(server.ask("POST", "/v3/templates", {"name": "w"}).body) for _ in range(20)]
    paths = [f"/templates/w/builds/{each['buildID']}/status" for each in asked]
    assert {json.loads(server.ask("GET", path).body)["status"] for path in paths} == {"waiting"}


def test_a_build_that_can_never_start_fails(server):
    with pytest.raises(BuildException, match="does not have"):
        Template.build(Template().from_image("small"), "large", memory_mb=1 << 20)


def test_an_image_that_the_operator_tagged_runs_as_it_says(server):
    Template.build(Template().from_image("small"), "small.invalid/app:2")
    assert [Template.exists(name) for name in ("small", "minimal")] == [True, False]
    assert Sandbox.create("small.invalid/app:1").commands.run("whoami").stdout == "root\n"


def test_a_client_names_no_path_and_pulls_only_where_allowed(start_server, tmp_path, closing):
    repository = Repository(address := closing(running_registry(tmp_path)))
    pulled = repository.add_image("1", [repository.add_layer(minimal_tar(tmp_path / "a.tar"))])
    (tmp_path / "Dockerfile").write_text("FROM agentenv/minimal")
    start_server("--registry", address, "--image-metadata", "image")
    Template.build(Template().from_image(pulled), "pulled")
    assert Sandbox.create(metadata={"image": pulled}).commands.run("whoami").stdout == "root\n"

    paths = [str(tmp_path / "a.tar"), str(tmp_path), "./Dockerfile", "~", "a.tar", "agentenv/../x"]
    others = [pulled.replace("127.0.0.1", "localhost"), "debootstrap:stable", "sha256:" + "0" * 64]
    for name in paths + others:
        with pytest.raises(BuildException, match=r"no reference|nor from an allowed registry"):
            Template.build(Template().from_image(name), "refused")
        with pytest.raises(SandboxException, match=r"no reference|nor from an allowed registry"):
            Sandbox.create(metadata={"image": name})
        with pytest.raises(SandboxException, match="not found"):
            Sandbox.create(name)
