import subprocess
import sys

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def cli():
    """Run the real command line: `cli("types", "--json").stdout`. It must exit with `status`, without a traceback."""

    def run(*arguments, status=0, **options):
        command = [sys.executable, "-m", "gguftool", *map(str, arguments)]
        # A piped stdout is UTF-8 on every system, but stderr keeps the system's encoding.
        decoding = {"encoding": "utf-8", "errors": "surrogateescape"}
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, **decoding | options)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stderr
        return done

    return run
