"""End-to-end tests: the commands, a browser, a reverse proxy, and a fit on the export."""

import re
import socket
import subprocess
import time

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect
from support.browser import (
    TIMEOUT_SECONDS,
    find_executable,
    get_case_id,
    get_value_button,
    open_page,
    press_keys,
    serve_app,
    wait_for_case,
)
from support.helpers import REPOSITORY, launch_review_server, read_rows
from support.server import copy_table_with_images, create_review_app

import clearcbm as cc
from clearcbm.data.datasets.synthetic import draw_lesion

pytestmark = pytest.mark.full


TOKEN = "a-token-for-the-test"
DROP_FILE_SCRIPT = """bytes => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], "new.png"));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer: data, bubbles: true }));
}"""


def download_export(page, path):
    page.click("#export-button")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    download.value.save_as(path)
    return read_rows(path)


def test_review_survives_a_killed_server_and_its_export_can_be_fitted(page, image_model, backbone, tmp_path):
    with launch_review_server(image_model.directory, image_model.table, "--store", tmp_path / "store") as (_, base_url):
        title = open_page(page, f"{base_url}?search=synthetic-000")
        initial_contributions = page.inner_text("#contributions")
        get_value_button(page, "colour: pink").click()
        expect(page.locator("#guarantee")).to_contain_text("each with 1 reading")
        assert page.inner_text("#contributions") != initial_contributions
        case_id = get_case_id(page)
        press_keys(page, "1", "a")
        expect(page.locator("#progress")).to_have_text("1 of 240 decided")
    app = create_review_app(image_model.model, [image_model.table], tmp_path / "store")
    with serve_app(app) as base_url:  # the first server was killed
        open_page(page, f"{base_url}#{case_id}")
        expect(get_value_button(page, "colour: pink")).to_have_attribute("aria-pressed", "true")
        draw_lesion("tan", set(), np.random.default_rng(1000)).save(tmp_path / "new.png")
        page.evaluate(DROP_FILE_SCRIPT, list((tmp_path / "new.png").read_bytes()))
        assert wait_for_case(page, other_than=title) == "new.png"
        press_keys(page, "3", "a")
        expect(page.locator("#progress")).to_have_text("2 of 241 decided")
        rows = download_export(page, tmp_path / "reviewed.csv")
        assert [(row["_review decision"], row["colour"]) for row in rows if row["reviewed_with_clearcbm"]] == [
            ("carcinoma-like", "pink"),
            ("mole-like", ""),
        ]
        refitted_model = cc.ConceptBottleneck(backbone=backbone).fit(tmp_path / "reviewed.csv")
        assert rows[-1]["label"] == "mole-like"
        assert refitted_model.calibrated_model.schema == image_model.model.calibrated_model.schema

        page.fill("#search", "new.png")
        page.locator(".case-row").click()
        page.click("#remove-upload")
        page.get_by_role("button", name="Remove", exact=True).click()
        expect(page.locator("#progress")).to_have_text("1 of 240 decided")
        assert not list((tmp_path / "store/uploads").iterdir())


def test_annotation_by_keyboard_reaches_the_export(page, image_model, backbone, tmp_path):
    pd.read_csv(image_model.table)[["image", "label"]].to_csv(tmp_path / "cases.csv", index=False)
    (tmp_path / "codebook.toml").write_text(
        '[concepts.streaks]\nvalues = ["absent", "regular", "irregular"]\nabout = "Lines at the <b>edge</b>"\n'
        "[concepts.redness]\nrange = [1, 5]\n"
    )
    flags = ("--codebook", tmp_path / "codebook.toml", "--root", image_model.table.parent, "--backbone", backbone)
    with launch_review_server(tmp_path / "cases.csv", *flags, command_name="annotate") as (_, base_url):
        titles = [open_page(page, base_url)]
        expect(page.locator("#concepts")).to_contain_text("Lines at the <b>edge</b>")
        assert not re.search(r"%|-like|Model", page.inner_text("main"))
        for index in range(9):
            press_keys(page, str(index % 2 + 1), str(index % 5 + 1), "a")
            titles.append(wait_for_case(page, other_than=titles[-1]))
        press_keys(page, "b")
        expect(page.locator("#case-title")).to_have_text(titles[-2])
        expect(page.locator("#progress")).to_have_text("6 annotated for training, 3 for scoring")
        expect(page.locator(".learning-curve").first).to_contain_text("F1 on 3 scored")
        expect(page.locator(".learning-curve").first).to_contain_text("No training image yet: irregular")
        rows = {row["image"].rpartition("/")[2]: row for row in download_export(page, tmp_path / "annotated.csv")}
    assert [(rows[title]["streaks"], rows[title]["redness"], rows[title]["split"]) for title in titles[:3]] == [
        ("absent", "1", "train"),
        ("regular", "2", "train"),
        ("absent", "3", "test"),
    ]


def test_documented_nginx_configuration_serves_the_page_under_a_path_prefix(page, image_model, tmp_path):
    nginx = find_executable("nginx", "/usr/sbin/nginx")
    location_block = re.search(r"```nginx\n(.*?)```", (REPOSITORY / "docs/deployment.md").read_text(), re.DOTALL)[1]
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    table = copy_table_with_images(image_model, tmp_path / "data")
    with serve_app(create_review_app(image_model.model, [table], tmp_path / "store", TOKEN)) as base_url:
        temp_path_kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        temp_paths = "".join(f"{kind}_temp_path {tmp_path / kind};" for kind in temp_path_kinds)
        server_block = (
            f"server {{ listen 127.0.0.1:{port}; {location_block.replace('http://127.0.0.1:8470/', base_url)} }}"
        )
        main_context = f"daemon off; master_process off; pid {tmp_path}/pid; events {{}}"
        (tmp_path / "nginx.conf").write_text(f"{main_context} http {{ access_log off; {temp_paths} {server_block} }}")
        with subprocess.Popen([nginx, "-e", "stderr", "-c", tmp_path / "nginx.conf"]) as proxy:
            try:
                deadline = time.monotonic() + TIMEOUT_SECONDS
                while not (tmp_path / "pid").exists():
                    assert proxy.poll() is None, "nginx exited during startup"
                    assert time.monotonic() < deadline, f"nginx did not start within {TIMEOUT_SECONDS} s"
                    time.sleep(0.05)
                assert page.goto(f"http://127.0.0.1:{port}/clearcbm/api/cases").status == 401
                title = open_page(page, f"http://127.0.0.1:{port}/clearcbm/?token={TOKEN}")
                assert TOKEN not in page.url
                press_keys(page, "h")
                expect(page.locator("#heat-map-layer img")).to_be_visible()
                press_keys(page, "1", "a")
                wait_for_case(page, other_than=title)
                assert sum(bool(row["_review decision"]) for row in download_export(page, tmp_path / "out.csv")) == 1
            finally:
                proxy.terminate()
