"""A guest sees the tree that extracting an image's layers in turn would make."""

import collections
import os
import random
import subprocess
import tarfile

import pytest

import agentenv
from agentenv._host.filetree import FileTree
from agentenv.errors import ImageError
from agentenv.images.formats.archives import add_members, read_members
from tests.images.layers import entry_of, minimal_tar, tar_of, write_layout, write_tar
from tests.support import AMPLE, program

FOLDER = (tarfile.DIRTYPE, "")

# A folder's time, size and links depend on the file system.
LISTING = r"""cd t; find . -mindepth 1 \( -type d -printf '0 %p %y %m %U:%G\n' \
    -o -printf '%D:%i %p %y %m %U:%G %n %s %Ts %l\n' \); grep -r . . | sed 's/^/0 /'"""


def parse(listing):
    """Without inode numbers, but with the sets of names that share one."""
    rows, links = (
        [line.split(" ", 1) for line in listing.splitlines()],
        collections.defaultdict(set),
    )
    for inode, rest in rows:
        links[inode].add(rest.split()[0])
    links.pop("0")
    return sorted(rest for _, rest in rows), sorted(map(sorted, links.values()))


class RandomStack:
    """Layers for one folder, with so few names that they often collide.

    Our own tree only keeps out what no extraction accepts. It is not what guests are compared with.
    """

    def __init__(self, dice, root, has_owners):
        self.dice, self.root, self.ids = dice, root, (0, 0, 7, 1000) if has_owners else (0,)
        self.tree = FileTree()

    def _path(self):
        return "/".join([self.root, *self.dice.choices("abc", k=self.dice.randint(1, 3))])

    def _is_in_a_folder(self, path):
        try:
            parent = self.tree.get(os.path.dirname(path))
        except ImageError:
            return False
        return parent and parent.is_directory

    def _entry(self, name, value, mode=0o755):
        fields = {"uid": self.dice.choice(self.ids), "gid": self.dice.choice(self.ids)}
        entry, data = entry_of(name, value, mode=mode, mtime=self.dice.randrange(1 << 31), **fields)
        members = read_members([entry.tobuf(), data.getvalue()], lambda *_: [])
        add_members(self.tree, members, is_layer=True)
        return entry, data

    def _whiteout(self, path):
        folder, name = os.path.split(path)
        return self._entry(f"{folder}/.wh.{'.wh..opq' if self.dice.random() < 0.2 else name}", "")

    def _addition(self, path):
        dice, kind = self.dice, self.dice.randrange(10)
        files = [name[1:] for name, node in self.tree.root.walk() if node.is_file]
        target = self.tree.resolve(path)[0][1:]
        files = [name for name in files if not f"{name}/".startswith(f"{target}/")]
        if kind < 3:
            return self._entry(path, FOLDER, dice.choice([0o755, 0o700, 0o1777]))
        if kind < 5:
            link = dice.choice([f"/{self._path()}", dice.choice("abc"), "."])
            return self._entry(path, (tarfile.SYMTYPE, link), 0o777)
        if kind < 7 and files:
            return self._entry(path, (tarfile.LNKTYPE, dice.choice(files)))
        if kind == 7 and dice.random() < 0.3:
            return self._entry(path, (tarfile.FIFOTYPE, ""), 0o644)
        text = f"{dice.random()}\n" * dice.choice([0, 1, 1, 3])
        return self._entry(path, text, dice.choice([0o644, 0o600, 0o4755]))

    def next_layer(self):
        if not self.tree.get(self.root):
            yield self._entry(self.root, FOLDER)
        kinds = [self._whiteout] * self.dice.randrange(4)
        kinds += [self._addition] * self.dice.randrange(16)
        if self.dice.random() < 0.5:  # The specification only advises that whiteouts come first.
            self.dice.shuffle(kinds)
        for entry_at in kinds:
            if self._is_in_a_folder(path := self._path()):
                yield entry_at(path)


@pytest.mark.heavy_when_emulated
@pytest.mark.parametrize(
    ("seed", "depth"),
    [(0, 11), *(pytest.param(n, (3, 7, 40)[n % 3], marks=pytest.mark.heavy) for n in range(1, 10))],
)
def test_random_layers_give_the_tree_that_umoci_unpacks(backend, tmp_path, request, seed, depth):
    """The deeper stacks have more layers than a backend can mount, so some are merged."""
    if backend == "namespace":
        request.getfixturevalue("own_cache")
    dice, is_root = random.Random(seed), not os.geteuid()
    stacks = [RandomStack(dice, f"t/{number}", is_root) for number in range(40)]
    layers = [minimal_tar(tmp_path / "base.tar"), tar_of(tmp_path / "t.tar", {"t": FOLDER})]
    for number in range(depth):
        entries = (entry for stack in stacks for entry in stack.next_layer())
        layers.append(write_tar(tmp_path / f"{number}.tar", entries))
    layout, root = write_layout(tmp_path / "layout", layers), tmp_path / "root"

    unpack = ["raw", "unpack", *["--rootless"] * (not is_root), "--image", f"{layout}:v1", root]
    subprocess.run([program("umoci"), *unpack], check=True)
    expected = subprocess.check_output(LISTING, shell=True, cwd=root, text=True)
    with agentenv.Sandbox(layout, backend=backend) as box:
        assert box.run(f"(cd /; {LISTING}) >/tmp/listing", AMPLE).output == ""
        found = box.read("/tmp/listing").decode()
    assert parse(found) == parse(expected.replace(f" {os.getuid()}:{os.getgid()}", " 0:0"))
    assert any(len(names) > 1 for names in parse(found)[1])


def output_of(image, command):
    with agentenv.Sandbox(image) as box:
        return box.run(command).output


def test_an_opaque_folder_that_replaces_a_symlink_does_not_follow_it(own_cache, push):
    below = {"o/usr/kept": "", "o/lib": (tarfile.SYMTYPE, "usr")}
    above = {"o/lib": FOLDER, "o/lib/.wh..wh..opq": "", "o/lib/new": ""}
    assert output_of(push(below, above), "echo /o/*/*") == "/o/lib/new /o/usr/kept\n"


def test_a_whiteout_follows_a_symlink_that_is_replaced_only_later(own_cache, push):
    below = {"o/usr/gone": "", "o/usr/kept": "", "o/lib": (tarfile.SYMTYPE, "usr")}
    above = {"o/lib/.wh.gone": "", "o/lib": ""}
    assert output_of(push(below, above), "echo /o/*/*") == "/o/usr/kept\n"


def test_a_whiteout_follows_a_symlink_of_its_own_layer(own_cache, push):
    below = {"o/a/file": "", "o/b/file": "", "o/lib": (tarfile.SYMTYPE, "a")}
    above = {"o/lib": (tarfile.SYMTYPE, "b"), "o/lib/.wh.file": ""}
    assert output_of(push(below, above), "echo /o/*/*") == "/o/a/file\n"


def test_a_linked_files_folder_may_become_a_loop_of_symlinks(own_cache, push):
    below = {"o/file": "", "o/folder/link": (tarfile.LNKTYPE, "o/file")}
    above = {"o/folder": (tarfile.SYMTYPE, "folder")}
    assert output_of(push(below, above), "stat -c %h /o/file") == "1\n"


@pytest.mark.parametrize(("size", "links"), [(1 << 20, 1), ((1 << 20) + 1, 2)])
def test_only_a_small_file_is_copied_to_correct_its_count_of_links(own_cache, push, size, links):
    below = {"o/file": "x" * size, "o/link": (tarfile.LNKTYPE, "o/file")}
    image = push(below, {"o/.wh.link": ""})
    assert output_of(image, "stat -c '%n %h %s' /o/*") == f"/o/file {links} {size}\n"


def test_a_hard_link_to_a_device_is_left_out_with_it(own_cache, push):
    files = {"o/tty": (tarfile.CHRTYPE, ""), "o/link": (tarfile.LNKTYPE, "o/tty"), "o/file": ""}
    assert output_of(push(files), "echo /o/*") == "/o/file\n"


def test_a_last_entry_needs_no_padding(own_cache, tmp_path):
    layer = tar_of(tmp_path / "layer.tar", {"last": "whole"})
    os.truncate(layer, tarfile.BLOCKSIZE + len("whole"))
    layout = write_layout(tmp_path / "layout", [minimal_tar(tmp_path / "base.tar"), layer])
    assert output_of(layout, "cat /last") == "whole"


def test_a_file_copied_into_proc_does_not_stop_the_next_step(own_cache, tmp_path):
    (tmp_path / "x").touch()
    (tmp_path / "Dockerfile").write_text("FROM agentenv/minimal\nCOPY x /proc/loadavg\nRUN >/ran")
    assert output_of(tmp_path, "ls /ran") == "/ran\n"


def test_a_layer_can_come_twice(own_cache, push):
    twice, between = (
        {"opt/a": "twice", "opt/.wh.b": ""},
        {"opt/a": "once", "opt/b": "", "opt/c": ""},
    )
    with agentenv.Sandbox(push(twice, between, twice)) as box:
        assert box.run("echo $(cat /opt/a) $(ls /opt)").output == "twice a c\n"
