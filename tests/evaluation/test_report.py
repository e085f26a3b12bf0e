"""The page, driven in headless Chromium."""

import html
import json
import re
import shutil
import subprocess

import numpy as np
import pytest

from tfasr.evaluation.report import PLAYABLE, write_report
from tfasr.scoring import Pair, Score

MARKUP = '</script><img/src=x/onerror="window.ran=1"><!--{{7*7}}&amp;'
DRIVER = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((each) => each.textContent);
const ids = () => texts("#utterances tbody td:first-child");
const search = (text) => { const box = all("#search")[0]; box.value = text; box.dispatchEvent(new Event("input")); };
const player = all("audio")[0];
const seen = {
  title: texts("h1")[0], totals: texts(".totals dd:not(.note)"), plots: texts(".plot th"), drawn: ids().length,
  worst: ids()[0], said: texts("#utterances tbody tr:first-child del"), players: all("audio").length,
  heard: texts("#utterances tbody tr:first-child ins"), confusion: texts("#confusions tr:first-child td"),
};
addEventListener("load", () => {  // which waits for the players to read their clips
  seen.seconds = player.duration;
  all("[data-key=id]")[0].click(); all("[data-key=id]")[0].click(); seen.last = ids()[0];
  all("#next")[0].click(); seen.secondPage = [ids()[0], texts("#range")[0]];
  search("WORD 777 OF"); seen.found = ids();
  search("nothing like it"); seen.none = texts("#range")[0];
  search(""); all("#only-errors")[0].click(); seen.wrong = texts("#range")[0];
  seen.injected = all("img").length + (window.ran ?? 0);
  document.body.textContent = JSON.stringify(seen);
});
</script>"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("Chromium is not installed")
    pairs = [Pair(MARKUP, f"a {MARKUP} c d", "a <b>x</b> c", {"speaker": MARKUP})]
    for number in range(1, 10_000):
        heard = "if" if number % 10 == 0 else "of"
        pairs.append(Pair(f"u{number}", f"word {number} of many", f"word {number} {heard} many", {"speaker": "ann"}))
    score, folder = Score(pairs), tmp_path_factory.mktemp("report")
    write_report(
        folder / "page.html",
        score,
        title=MARKUP,
        summary=score.summary(),
        durations=[0.7, 4.0] * 5000,
        load_audio=lambda index, rate: np.sin(np.arange(rate * (1 if index else 2), dtype=np.float32) / 5) / 4,
    )
    page = (folder / "page.html").read_text()
    assert len(page) < 3e6 and "http" not in page.replace("http-equiv", "")
    (folder / "page.html").write_text(page + DRIVER)
    offline = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={folder}/profile", *offline]
    command = [browser, *flags, "--dump-dom", (folder / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL).group(1)))


def test_totals_plots_and_confusions(seen):
    assert seen["totals"][:2] == ["2.50%", "1,001"]
    assert seen["plots"] == [MARKUP, "ann", "0.5 to 1 s", "3 to 5 s"]
    assert seen["confusion"] == ["999 ×", "ofif", "substituted"]


def test_the_worst_come_first_and_can_be_played(seen):
    assert (seen["worst"], seen["players"]) == (MARKUP, PLAYABLE)
    assert seen["seconds"] == pytest.approx(2, abs=0.2)


def test_sorting_paging_and_search_over_ten_thousand_rows(seen):
    assert (seen["drawn"], seen["last"], seen["secondPage"]) == (100, "u9999", ["u9899", "101 to 200 of 10000"])
    assert (seen["found"], seen["none"], seen["wrong"]) == (["u777"], "No match", "1 to 100 of 1000")


def test_users_text_stays_text(seen):
    assert (seen["title"], seen["said"], seen["heard"], seen["injected"]) == (MARKUP, [MARKUP, "d"], ["<b>x</b>"], 0)
