"""Hard links in a snapshot."""

import agentenv

PAIRS = 300  # enough for the guest's table of inodes to grow several times

MAKE = f"""
mkdir a; for n in $(seq {PAIRS}); do echo $n >a/$n; done; cp -al a b; ln a/1 third
echo shared >/dev/shm/a; ln /dev/shm/a /dev/shm/b
"""
DESCRIBE = """
for n in $(ls a); do [ a/$n -ef b/$n ] && read text <b/$n && [ $text = $n ] && echo; done | wc -l
stat -c %h third b/2 /dev/shm/b; cat /dev/shm/b
"""


def test_each_name_keeps_its_own_file(closing):
    box = closing(agentenv.Sandbox(backend="namespace"))
    box.run(MAKE)
    box.snapshot()  # The next must start from nothing.
    clone = closing(agentenv.Sandbox(snapshot=box.snapshot()))
    assert clone.run(DESCRIBE).output.split() == [str(PAIRS), "3", "2", "2", "shared"]
