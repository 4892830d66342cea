"""The pages while the lake changes beneath them, and while their server or its catalog hangs."""

import re
from contextlib import ExitStack, closing, contextmanager, suppress
from urllib.parse import urlsplit

import pyarrow as pa
import pytest
from playwright.sync_api import expect

import headrace
from headrace.catalog.urls import parse_catalog_url
from headrace.errors import BadRecordError, UnavailableError
from headrace.monitor.lake import Lake
from headrace.web.app import dashboard_app
from headrace.web.guard import Access
from headrace.web.server import serving
from tests.support.browser import drawn
from tests.support.hanging import HangingRelay
from tests.support.watched import SHOP, batch, commit_files, files, running, runs_in

pytestmark = pytest.mark.slow

STRICT = SHOP.replace(", on_bad_record = 'dead_letter'", "")


@contextmanager
def served(url, home):
    with (
        closing(Lake(parse_catalog_url(url), str(home / "checkpoints"))) as lake,
        serving(dashboard_app(lake), Access(), 0) as address,
    ):
        yield address


@pytest.fixture
def home(tmp_path):
    return tmp_path / "lake"


@pytest.fixture
def site(home):
    with served(f"sqlite:///{home}/catalog.db", home) as address:
        yield address


def selected(page):
    return page.evaluate("getSelection().toString()")


def one_row(id_=1):
    return pa.table({"id": [id_]})


def test_a_remedy_stays_selected_while_its_page_goes_on_and_goes_when_the_table_heals(site, lake, page):
    table = lake.create_table("piled", "id BIGINT")
    commit_files(table, files(100))
    page.goto(f"{site}/table?name=piled")
    page.locator(".command").click()
    commit_files(table, files(20, prefix="more"))
    expect(page.locator(".problem")).to_contain_text("120 small files")
    assert selected(page) == "headrace optimize piled"
    table.overwrite(one_row())
    expect(page.locator(".pill")).to_have_text("Healthy")


def test_a_pipeline_that_fails_says_so_while_its_text_is_selected(site, home, page):
    with running(home, "CREATE SINK a AS SELECT 1 id", "another"):
        pass
    with running(home, "CREATE SINK b AS SELECT 1 id", "busy") as busy:
        busy.publish()
        with suppress(BadRecordError), running(home) as shop:
            shop.publish()
            page.goto(site)
            expect(page.locator("h2")).to_have_text(["busy", "shop", "another"])
            page.get_by_role("link", name="shop").select_text()
            raise BadRecordError("orders stopped: no number")
        expect(page.locator(".pill")).to_have_text(["Failed", "Running", "Finished"])
    assert selected(page) == "shop"


def test_a_failed_pipeline_keeps_its_page_through_the_advised_edit(site, home, page):
    with suppress(BadRecordError), running(home, STRICT):
        raise BadRecordError("orders stopped: no number", "Add on_bad_record = 'dead_letter'.")
    page.goto(f"{site}/pipeline?id={runs_in(home)[0].id}")
    expect(page.locator(".title .pill")).to_have_text("Failed")
    with running(home) as run:
        run.publish()
        expect(page.locator(".title .pill")).to_have_text("Running")
        expect(page.locator(".node .name").last).to_have_text("raw_rejects")


def test_the_sink_that_failed_is_marked_in_the_graph(site, home, page):
    with suppress(BadRecordError), running(home):
        raise BadRecordError("orders stopped: no number")
    page.goto(f"{site}/pipeline?id={runs_in(home)[0].id}")
    expect(page.locator(".node", has_text="Failed").locator(".name")).to_have_text(["orders"])


@pytest.mark.parametrize("before", ["never run", "failed"])
def test_a_pipeline_that_is_starting_says_so(site, home, page, before):
    if before == "failed":
        with suppress(BadRecordError), running(home):
            raise BadRecordError("no number")
    with running(home, start=False):
        page.goto(site)
        expect(page.locator(".pill")).to_have_text("Starting")


def test_a_pipeline_shows_its_sources_counts_and_what_it_waits_for(site, home, page):
    with running(home) as run:
        run.batch(batch("orders", 90, read=100, rejected=4))
        run.waiting(["orders"], UnavailableError("the catalog is out of reach"), 2)
        run.publish()
        page.goto(f"{site}/pipeline?id={runs_in(home)[0].id}")
        expect(page.locator(".title .pill")).to_have_text("Waiting")
        expect(page.locator(".problem")).to_contain_text("the catalog is out of reach")
        expect(page.locator(".node.waiting .name")).to_have_text(["orders"])
        expect(page.locator("[data-key^=Sources] td")).to_have_text(["raw", "100", "90", "4"])
        run.resumed(["orders"])
        expect(page.locator(".title .pill")).to_have_text("Running")


@pytest.mark.parametrize("hung", ["server", "catalog"])
def test_every_page_has_a_banner_for_as_long_as_the_server_or_its_catalog_hangs(postgres, home, page, hung):
    with HangingRelay(postgres.port) as database, ExitStack() as held:
        url = postgres.catalog_url(port=database.port)
        with headrace.connect(url, home / "tables") as catalog:
            catalog.create_table("t", "id BIGINT")
        with running(home):
            pass
        front = held.enter_context(HangingRelay(urlsplit(held.enter_context(served(url, home))).port))
        pages = [page, *(page.context.new_page() for _ in range(4))]
        paths = ["", f"pipeline?id={runs_in(home)[0].id}", "tables", "table?name=t", "history?name=t"]
        for each, path in zip(pages, paths, strict=True):
            each.goto(f"http://127.0.0.1:{front.port}/{path}")
            expect(drawn(each).locator("#stale")).to_be_hidden()
        relay = front if hung == "server" else database
        held.callback(relay.open.set)
        relay.open.clear()
        for each in pages:
            expect(each.locator("#stale")).to_contain_text(re.compile(f"The {hung}.* does not answer"))
        relay.open.set()
        for each in pages:
            expect(each.locator("#stale")).to_be_hidden()


def test_a_copied_link_to_time_travel_shows_the_same_version_after_a_commit(site, lake, page):
    table = lake.create_table("t", "id BIGINT")
    table.append(one_row())
    page.goto(f"{site}/table?name=t")
    links = [page.get_by_role("link", name="Time travel").evaluate("link => link.href")]
    page.goto(f"{site}/history?name=t")
    links += [drawn(page).get_by_role("link", name="Time travel").evaluate("link => link.href"), page.url]
    table.append(one_row())
    for link in links:
        page.goto(link)
        expect(page.locator("output")).to_have_text("Version 1")


def test_the_slider_keeps_the_focus_and_follows_the_browsers_back(site, lake, page):
    table = lake.create_table("t", "id BIGINT")
    for id_ in range(3):
        table.append(one_row(id_))
    page.goto(f"{site}/history?name=t")
    page.get_by_role("slider").focus()
    for version in (2, 1):
        page.keyboard.press("ArrowLeft")
        expect(page.get_by_role("heading", name=f"The table at version {version}")).to_be_visible()
        expect(page.get_by_role("slider")).to_be_focused()
    page.go_back()
    expect(page.get_by_role("heading", name="The table at version 2")).to_be_visible()
    expect(page.get_by_role("slider")).to_have_value("2")


def test_times_name_their_zone(site, lake, page):
    lake.create_table("t", "id BIGINT")
    page.goto(f"{site}/history?name=t")
    expect(page.locator(".stack .muted").first).to_contain_text(re.compile(r"\d\d:\d\d:\d\d GMT-[45]"))


def test_a_version_whose_files_were_vacuumed_says_so(site, lake, page):
    table = lake.create_table("t", "id BIGINT", properties={"delta.logRetentionDuration": "interval 30 days"})
    table.append(one_row())
    table.overwrite(one_row(2))
    page.goto(f"{site}/history?name=t&version=1")
    expect(drawn(page).locator(".finding")).to_have_count(0)
    lake.mirrors.sync()
    table.vacuum("0 seconds", force=True)
    page.reload()
    expect(page.locator(".finding")).to_contain_text("can no longer be read")
    expect(page.locator("#files .pill")).to_have_text("Gone")


def test_on_a_phone_the_commits_come_before_the_chosen_version_and_show_it(site, lake, page):
    table = lake.create_table("t", "id BIGINT")
    for number in range(20):
        table.commit(files(1, prefix=f"{number}-"))
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(f"{site}/history?name=t&version=5")
    expect(page.locator(".timeline [aria-current]")).to_be_in_viewport()
    assert page.locator(".timeline").bounding_box()["y"] < page.locator("#files").bounding_box()["y"]
