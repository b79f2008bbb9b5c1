"""A program in the guest draws frames, and the trainer reads them as NumPy views."""

import math
import subprocess
import tempfile
from pathlib import Path

import agentenv

SHAPE = (720, 1280, 3)


def build_painter() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("painter.c"), Path(folder, "painter")
        subprocess.run(["cc", "-O2", "-s", source, "-o", program], check=True)
        return program.read_bytes()


def start_painter(box: agentenv.Sandbox, painter: bytes, shape: tuple[int, ...] = SHAPE) -> None:
    """Start it as a trusted command, with a pair of pipes to the shell as its doorbell."""
    box.write("/opt/painter", painter)
    box.run("chmod +x /opt/painter; mkfifo /opt/{orders,done}; exec 3<>/opt/orders 4<>/opt/done")
    box.run(f"/opt/painter {math.prod(shape)} </opt/orders >/opt/done &", trusted=True)


def paint(box: agentenv.Sandbox, number: int) -> None:
    box.run(f"echo {number} >&3; read <&4")


def main() -> None:
    with agentenv.Sandbox(frame_shape=SHAPE) as box:
        start_painter(box, build_painter())
        for number in (10, 20, 30):
            paint(box, number)
            frame = box.frame(copy=False)
            print(frame.shape, frame[0, 0, 0])


if __name__ == "__main__":
    main()
