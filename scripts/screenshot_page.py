"""Redraws docs/page.png: the built-in page on the test model, under load. Needs the set-up of `make test-ops`:

PYTHONPATH=test:test/ops .venv-ops/bin/python scripts/screenshot_page.py
"""

import subprocess
import time

from browser import Page
from harness import BINARY, ROOT, TEST_MODEL, Daemon

CHART_SECONDS = 120
LOAD = "--request-rate 1 --max-concurrency 8 --random-input-len 200 --random-output-len 500 --ignore-eos"
QUESTIONS = ("My code is 583019.", "What is 7 + 8?", "What is my code?")


def main() -> None:
    flags = ("--served-model-name", "test model", "--max-num-seqs", 6, "--max-model-len", 1024)
    with Daemon(TEST_MODEL, *flags, "--kv-cache-memory-bytes", "32M") as daemon:
        page = Page()
        load = subprocess.Popen([str(BINARY), "bench", "serve", "--url", daemon.url, *LOAD.split()])
        try:
            page.open(daemon.url)
            time.sleep(CHART_SECONDS)
            for question in QUESTIONS:
                page.ask(question)
            page.find(".reply:nth-child(4) summary").click()
            page.driver.save_screenshot(ROOT / "docs" / "page.png")
        finally:
            load.terminate()
            page.driver.quit()


if __name__ == "__main__":
    main()
