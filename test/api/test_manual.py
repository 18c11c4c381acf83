"""The examples in docs/clients.md work as they are written."""

import os
import re
import subprocess
import sys

from api_helpers import SMALL_CACHE, copy_test_model
from harness import PATIENCE_SECONDS, ROOT, Daemon

EXAMPLES = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs" / "clients.md").read_text(), re.DOTALL)
GREETING = "Hello! I am a test model."


def test_every_example_prints_the_model_s_answer(tmp_path):
    model = copy_test_model(tmp_path, {"temperature": 0})
    expected = [GREETING, GREETING, GREETING, "The tool says: 357", "tone=", GREETING]
    with Daemon(model, *SMALL_CACHE, "--served-model-name", "qwen") as daemon:
        for (language, code), answer in zip(EXAMPLES, expected, strict=True):
            command = [
                sys.executable if language == "python" else "sh",
                "-c",
                code.replace("http://127.0.0.1:8000", daemon.url),
            ]
            printed = subprocess.check_output(
                command, env={**os.environ, "no_proxy": "*"}, text=True, timeout=PATIENCE_SECONDS
            )
            assert answer in printed, code
