"""Drives the timeline page as a user does, through WebDriver, in Chromium or Firefox."""

import shutil
import time
from urllib.parse import parse_qs, urlsplit

from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.common.actions.action_builder import ActionBuilder

RIGHT_MARGIN = 8
QUIET = "--headless --no-sandbox --disable-gpu --disable-background-networking --no-first-run"
PROGRAMS = {"chromium": ("chromium", "chromedriver"), "firefox": ("firefox-esr", "geckodriver")}


def start(name):
    """Return a driver, or None if the browser or its driver is not installed."""
    browser, driver = map(shutil.which, PROGRAMS[name])
    if not (browser and driver):
        return None
    if name == "chromium":
        options = webdriver.ChromeOptions()
        for flag in QUIET.split():
            options.add_argument(flag)
        options.binary_location = browser
        return webdriver.Chrome(options, webdriver.ChromeService(driver))
    options = webdriver.FirefoxOptions()
    options.add_argument("-headless")
    options.binary_location = browser
    return webdriver.Firefox(options, webdriver.FirefoxService(driver))


class Page:
    def __init__(self, driver, path, size=(1366, 625), fragment=""):
        self.driver = driver
        self.run = driver.execute_script
        driver.get("about:blank")
        driver.set_window_size(*size)
        inner = self.run("return [innerWidth, innerHeight]")
        driver.set_window_size(*(2 * want - got for want, got in zip(size, inner, strict=True)))
        driver.get(path.as_uri() + fragment)
        self.run("window.errors = []; onerror = (text) => errors.push(text)")
        self.settle()

    def settle(self):
        self.driver.execute_async_script(
            "requestAnimationFrame(() => requestAnimationFrame(arguments[0]))"
        )
        assert not self.run("return window.errors")

    def find(self, selector, text=""):
        found = self.run(
            "return [...document.querySelectorAll(arguments[0])]"
            ".find((each) => each.textContent.includes(arguments[1]))",
            selector, text,
        )  # fmt: skip
        assert found, f"there is no {selector} with {text!r}"
        return found

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.run(script, selector)

    def facts(self):
        return dict(zip(self.texts("#details dt"), self.texts("#details dd"), strict=True))

    def table(self):
        return self.run(
            "return [...document.querySelectorAll('#details tbody tr')]"
            ".map((row) => [...row.cells].map((cell) => cell.textContent))"
        )

    @property
    def heading(self):
        return self.texts("#details h2")[0]

    def click(self, selector, text=""):
        self.find(selector, text).click()
        self.settle()

    def press(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()
        self.settle()

    def address(self):
        time.sleep(0.2)  # The page saves its address once the view has come to rest.
        return {
            k: v[0]
            for k, v in parse_qs(urlsplit(self.run("return location.href")).fragment).items()
        }

    def view(self):
        address = self.address()
        return int(address["from"]), int(address["to"])

    def label(self, lane):
        return self.run(
            "return [...document.querySelectorAll('.row .name')]"
            ".find((each) => each.title === arguments[0])?.parentElement",
            lane,
        )

    def use_tool(self, lane, tool):
        label = self.label(lane)
        ActionChains(self.driver, duration=0).move_to_element(label).perform()
        next(e for e in label.find_elements("css selector", ".tool") if e.text == tool).click()
        self.settle()

    def points(self, lane, *times, row=0):
        """Return where some times are on a lane. `row` counts the lane's tracks from the top."""
        first, last = self.view()
        box = self.run("return arguments[0].getBoundingClientRect().toJSON()", self.label(lane))
        left, right = self.run(
            "return [document.getElementById('labels').offsetWidth, "
            "document.getElementById('scroller').clientWidth]"
        )
        scale = (right - RIGHT_MARGIN - left) / (last - first)
        y = round(box["top"] + box["height"] * (row + 0.5))
        return [(int(left + (ns - first) * scale), y) for ns in times]

    def point(self, lane, ns, row=0):
        return self.points(lane, ns, row=row)[0]

    def mouse(self, *points, presses=True, key=None):
        """Click at one point, or drag through several."""
        if key:
            ActionChains(self.driver).key_down(key).perform()
        actions = ActionBuilder(self.driver, duration=0)
        pointer = actions.pointer_action
        pointer.move_to_location(*points[0])
        if presses:
            pointer.pointer_down()
            for point in points[1:]:
                pointer.move_to_location(*point)
            pointer.pointer_up()
        actions.perform()
        if key:
            ActionChains(self.driver).key_up(key).perform()
        self.settle()

    def look_at(self, point):
        """Return the name of the style sheet's colour that a pixel of the timeline has."""
        return self.run(
            """
            const canvas = document.getElementById("canvas");
            const [x, y] = [arguments[0], arguments[1] - canvas.getBoundingClientRect().top];
            const pixel = canvas.getContext("2d").getImageData(x, y, 1, 1).data.slice(0, 3);
            const hex = [...pixel].map((n) => n.toString(16).padStart(2, "0")).join("");
            const style = getComputedStyle(document.body);
            const names = "kernel copy store collective host range critical memory match paper";
            return names.split(" ").find((name) =>
              style.getPropertyValue(`--${name}`).replace(/^#fff$/, "#ffffff") === `#${hex}`);
            """,
            *point,
        )
