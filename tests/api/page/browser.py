"""Headless Chromium, which can reach only loopback, and the page as a user works it."""

import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By

from harness.servers import wait_for

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    # Nothing is fetched or reported, and no name resolves.
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    # These only save CPU time.
    "--window-size=920,700",
    "--disable-gpu",
    "--disable-extensions",
    "--force-prefers-reduced-motion",
    "--disable-features=BackForwardCache,RenderDocument,WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI",
]
FILL = """
for (const [name, value] of Object.entries(arguments[0])) {
  document.querySelector(`#${name}, [name=${name}]`).value = value;
}
"""
# Selenium's own click costs several times the CPU time, so it is kept for where the pointer matters.
CLICK = """
const control = [...document.querySelectorAll(arguments[0])].at(-1);
if (!control.checkVisibility()) throw new Error(`${arguments[0]} is hidden`);
control.click();
"""
WAIT_UNTIL_IDLE = """
const send = document.querySelector("#send");
const check = () => send.textContent === "Send" && arguments[0]();
new MutationObserver(check).observe(send, { childList: true });
check();
"""


@contextmanager
def chromium():
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip(
            "The page's tests need chromium and chromedriver: apt-get install chromium chromium-driver"
        )
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    for flag in FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):  # its sandbox refuses to run as root
        options.add_argument(flag)
    # Given the driver's path, Selenium does not run its manager, which downloads browsers and reports usage.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        yield running


class Tab:
    """Where a selector matches in several turns, the last one is meant."""

    def __init__(self, driver):
        self.driver = driver

    def find(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)[-1]

    def each(self, selector, expression="it.textContent"):
        script = f"return [...document.querySelectorAll(arguments[0])].map((it) => {expression})"
        return self.driver.execute_script(script, selector)

    def text(self, selector):
        """Exactly, and only if it is shown."""
        return self.each(selector, "it.checkVisibility() ? it.textContent : ''")[-1]

    def buttons(self):
        return list(filter(None, self.each("article:last-child button", "it.checkVisibility() && it.name")))

    def focused(self):
        return self.each(":focus", "it.id || it.name || it.parentNode.className")[0]

    def wait(self, condition):
        wait_for(condition, 60, pause=0.1)

    def wait_until_idle(self):
        self.driver.execute_async_script(WAIT_UNTIL_IDLE)

    def press(self, *keys):
        self.driver.switch_to.active_element.send_keys(*keys)

    def fill(self, **values):
        self.driver.execute_script(FILL, {name: str(value) for name, value in values.items()})

    def start(self, message="Hello", **settings):
        self.fill(message=message, **settings)
        self.driver.execute_script(CLICK, "#send")

    def say(self, message="Hello", **settings):
        self.start(message, **settings)
        self.wait_until_idle()

    def click(self, name):
        self.driver.execute_script(CLICK, f"#{name}, button[name={name}]")
        self.wait_until_idle()

    def replay(self):
        self.click("replay")
        return self.text(".verdict")

    def enter_key(self, key):
        self.wait(lambda: self.focused() == "key")
        self.press(key, Keys.ENTER)

    def emulate_phone(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": True}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
