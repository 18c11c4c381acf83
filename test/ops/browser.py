"""The built-in page in headless Chromium."""

import os
import shutil
from typing import Any

from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from harness import wait_until


class Page:
    def __init__(self) -> None:
        # Given no paths, Selenium would download a browser.
        chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
        assert chromium, "chromium is not installed"
        assert driver, "chromedriver is not installed"
        os.environ["no_proxy"] = "localhost,127.0.0.1"
        options = webdriver.ChromeOptions()
        options.binary_location = chromium
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        for flag in ("headless", "no-proxy-server", "disable-dev-shm-usage", "disable-component-update"):
            options.add_argument(f"--{flag}")
        options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        if os.geteuid() == 0:
            options.add_argument("--no-sandbox")  # Chromium does not start as root otherwise
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(driver))
        self.driver.set_window_size(1200, 900)

    def open(self, url: str) -> None:
        self.driver.get("about:blank")
        self.complaints()
        self.driver.get(url)
        wait_until(lambda: self.find("#status").text == "ready", "the page to be ready")

    def find(self, selector: str) -> Any:
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector: str) -> list[str]:
        script = "return [...document.querySelectorAll(arguments[0])].map(node => node.textContent)"
        return list(self.driver.execute_script(script, selector))

    def complaints(self) -> list[str]:
        """Exceptions, failed loads and breaches of the content policy since the last call."""
        return [entry["message"] for entry in self.driver.get_log("browser") if entry["level"] == "SEVERE"]

    def send(self, message: str) -> None:
        self.driver.execute_script("arguments[0].value = arguments[1]", self.find("#prompt"), message)
        self.find("#prompt").send_keys(Keys.ENTER)

    def wait_for_reply(self) -> None:
        wait_until(self.find("#send").is_displayed, "the reply to end")

    def ask(self, message: str) -> None:
        self.send(message)
        self.wait_for_reply()
