"""Makes docs/page.png: the page of `raincap serve`, with what the model really gives for rain.png.

Needs the dev extra, and chromium on the PATH.
"""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

HERE = Path(__file__).parent


def photograph(url: str, chromium: str, output: Path) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1200, "height": 790}, device_scale_factor=1.25)
        page.goto(url)
        page.locator("#files").set_input_files(HERE / "rain.png")
        expect(page.locator("[data-part=photo], .error").filter(visible=True)).to_be_visible(timeout=300_000)
        if failure := page.locator("[data-part=error]").first.text_content():
            sys.exit(failure)
        page.evaluate("document.activeElement.blur(), scrollTo(0, 0)")
        page.screenshot(path=output, full_page=True)
        print(page.locator("[data-part=ours]").text_content())
        browser.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="default")
    parser.add_argument("--output", type=Path, default=HERE.parent / "docs" / "page.png")
    arguments = parser.parse_args()
    chromium = shutil.which("chromium") or sys.exit("chromium is not on the PATH")
    command = [sys.executable, "-m", "raincap", "serve", "--port", "0", "--model", arguments.model]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                sys.stderr.write(line)
                if ready := re.search(r"ready at (\S+)", line):
                    return photograph(ready[1], chromium, arguments.output)
            sys.exit("the server did not start")
        finally:
            server.terminate()
            server.communicate()  # It still writes as it stops.


if __name__ == "__main__":
    main()
