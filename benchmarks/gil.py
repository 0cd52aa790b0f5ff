"""The share of a warm `requant` on one thread during which the GIL is held, sampled by py-spy.

python -m benchmarks.gil MODEL.gguf POLICY [IMATRIX]
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguftool

RATE = 500


def main() -> None:
    source, policy, *imatrix = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        output, samples = Path(folder, "out.gguf"), Path(folder, "samples.txt")

        def requant() -> float:
            start = time.process_time()
            gguftool.requant(source, policy, output, imatrix=next(iter(imatrix), None), threads=1, force=True)
            return time.process_time() - start

        requant()
        options = [
            "--gil",
            "--nonblocking",
            "--format",
            "raw",
            "--rate",
            RATE,
            "--output",
            samples,
            "--pid",
            os.getpid(),
        ]
        spy = subprocess.Popen(["py-spy", "record", *map(str, options)], stdout=subprocess.DEVNULL)
        time.sleep(1)
        seconds = requant()
        spy.send_signal(signal.SIGINT)
        spy.wait()
        stacks = [line.rsplit(" ", 1) for line in samples.read_text().splitlines()]
    held = sum(int(count) for _, count in stacks) / RATE
    print(f"{policy}: the GIL is held for {held:.3f} s of {seconds:.2f} s of CPU time: {held / seconds:.1%}")


if __name__ == "__main__":
    main()
