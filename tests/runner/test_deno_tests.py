"""Runs the TypeScript tests beside this file, so that pytest alone runs everything."""

import os
import subprocess
from pathlib import Path

from deno import find_deno_bin


def test_the_runners_unit_tests_pass():
    command = [find_deno_bin(), "test", "--no-remote", "--no-npm", "--no-prompt"]
    root, environment = Path(__file__).parents[2], os.environ | {"NO_COLOR": "1"}
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
