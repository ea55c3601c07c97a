"""The HTML report, in Chromium. Set SCREENSHOT to a file's name to look at it."""

import os

import pytest

from rankdbg.analysis.diagnosis import diagnose
from rankdbg.report import files
from support.sandbox import plain_ranks
from support.schedules import STALL, call, play
from support.vscode import browser_page


@pytest.fixture
def page():
    with browser_page(1100, 800) as page:
        page.requests = []
        page.on("request", lambda request: page.requests.append(request.url))
        yield page
        if picture := os.environ.get("SCREENSHOT"):
            page.screenshot(path=picture, full_page=True)


def test_a_real_hang(box, page):
    options = ["--hang-after=2", "--on-hang=abort", "--report=report.html"]
    box.rankdbg("run", *options, *plain_ranks(3, box.copy("bugs.py")), "another_op", "</script><img src=x>")
    page.goto((box.folder / "report.html").as_uri())
    assert page.locator(".verdict").inner_text().startswith("Rank 1 called barrier")
    assert page.locator("svg g.culprit").text_content().split()[:2] == ["rank", "1"]
    assert page.locator("svg .arrow").count() == 2
    assert "barrier" in page.locator("tr.mismatch").inner_text()
    assert "dist.barrier()" in page.locator(".finding .here").first.inner_text()
    assert "</script><img src=x>" in page.locator("body").inner_text()
    assert (page.locator("img").count(), len(page.requests)) == (0, 1)


def test_1024_ranks_stay_readable(box, page):
    def program(rank):
        node, across = range(rank // 8 * 8, rank // 8 * 8 + 8), range(rank % 8, 1024, 8)
        return [
            call("all_gather", node, 10),
            *[STALL] * (rank == 700),
            call("all_reduce", node, 11),
            call("all_reduce", across, 12),
        ]

    files.save(diagnose(play({rank: program(rank) for rank in range(1024)})), str(box.folder / "report.html"))
    page.goto((box.folder / "report.html").as_uri())
    assert page.locator(".verdict").inner_text().startswith("Rank 700 stands still")
    assert page.evaluate("document.body.scrollHeight") < 3000
    assert page.evaluate("document.documentElement.scrollWidth") <= 1100
