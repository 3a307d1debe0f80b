"""The review server on loopback: the latency and load behavior of its HTTP API, and its page in Chromium."""

import http.client
import json
import shutil
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import psutil
from PIL import Image

import clearcbm as cc
from benchmarks.common import Row, format_latencies, start_review_server, time_function
from benchmarks.datasets import DATA_DIRECTORY, WBCATT_TABLE, fit_wbcatt, read_dataset, write_large_jpegs

if TYPE_CHECKING:
    from playwright.sync_api import Page

CLIENT_COUNT = 16
LOAD_SECONDS = 60
MAX_REQUESTS_PER_CLIENT = 20_000
INTERVENTION_REPEATS = 100

QUEUE_SIZE = 50_000
CLICK_REPEATS = 40
LARGE_IMAGE_COUNT = 12
DWELL_MILLISECONDS = 2000  # a lower bound on the time that a reader spends on one image
CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
CASE_SELECTOR = "#case-view:not(.has-placeholder)"  # matches once a case is displayed
# Clicks `target`, and returns the seconds until the frame after the one in which `expected` first matches.
CLICK_LATENCY_SCRIPT = """async ([target, expected]) => {
    const waitForFrame = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    const start = performance.now();
    document.querySelector(target).click();
    await new Promise((resolve) => {
        const observer = new MutationObserver(() => document.querySelector(expected) && resolve(observer.disconnect()));
        observer.observe(document.body, { attributes: true, subtree: true });
    });
    await waitForFrame();
    return (performance.now() - start) / 1000;
}"""


class ApiClient:
    """A keep-alive connection to the review server at `url`."""

    def __init__(self, url: str) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", urlsplit(url).port, timeout=60)

    def request(self, route: str, body: bytes | None = None, content_type: str = "application/json") -> bytes:
        """GET `/api/<route>`, or POST `body` to it. Raises `RuntimeError` for any status other than 200."""
        method = "GET" if body is None else "POST"
        self.connection.request(method, f"/api/{route}", body, {"content-type": content_type})
        response = self.connection.getresponse()
        content = response.read()
        if response.status != 200:
            raise RuntimeError(f"{method} /api/{route} returned status {response.status}: {content!r}")
        return content

    def post_intervention(self, case_id: str) -> None:
        self.request(f"cases/{case_id}/correct", b'{"edits": {"cell_size": "big"}}')

    def upload_image(self, image: bytes) -> None:
        header = b'--boundary\r\nContent-Disposition: form-data; name="file"; filename="a.jpg"\r\n\r\n'
        self.request("predict", header + image + b"\r\n--boundary--\r\n", "multipart/form-data; boundary=boundary")


def benchmark_http_api(scratch_directory: Path) -> Iterator[Row]:
    """Measure latencies with wbcatt's 10,298 cases, then errors and memory under `CLIENT_COUNT` concurrent clients."""
    dataset, model = fit_wbcatt()
    model.save(scratch_directory / "model")
    image = dataset.paths[0].read_bytes()
    large_image = write_large_jpegs(scratch_directory, 1)[0].read_bytes()
    embedder = model.embedder()
    pixels = embedder.decode_pixels(image)[None]
    yield "Work", "Result"
    yield "The backbone alone, 1 image", measure_latency(lambda: embedder.runtime(pixels), 40)
    with start_review_server(scratch_directory / "model", WBCATT_TABLE) as (url, pid):
        client = ApiClient(url)
        case_ids = [entry["id"] for entry in json.loads(client.request("cases"))]
        yield "Upload, 224 px", measure_latency(lambda: client.upload_image(image), 40)
        yield "Upload, 12 MP", measure_latency(lambda: client.upload_image(large_image), 10)
        latency = measure_latency(lambda: client.post_intervention(case_ids[0]), INTERVENTION_REPEATS)
        yield "Correction, saved and explained", latency
        yield "The whole queue", measure_latency(lambda: client.request("cases"), 5)
        with ThreadPoolExecutor(CLIENT_COUNT) as pool:
            deadline = time.monotonic() + LOAD_SECONDS
            futures = [
                pool.submit(generate_load, url, case_ids[index::CLIENT_COUNT], image, deadline)
                for index in range(CLIENT_COUNT)
            ]
            memory_samples = []
            for _ in range(4):
                time.sleep(LOAD_SECONDS / 4)
                memory_samples.append(f"{psutil.Process(pid).memory_info().rss / 1e6:.0f}")
            counts = sum((future.result() for future in futures), Counter[str]())
    database = sqlite3.connect(scratch_directory / "model-review/reviews.sqlite")
    (stored_count,) = database.execute("SELECT count(*) FROM events").fetchone()
    lost_count = counts["intervention"] + INTERVENTION_REPEATS - stored_count
    yield (
        f"{CLIENT_COUNT} clients for {LOAD_SECONDS} s",
        f"{counts.total():,} requests, {counts['error']} errors, "
        f"{lost_count} of {counts['intervention']:,} corrections lost",
    )
    yield "The server's memory at each quarter of that", f"{', '.join(memory_samples)} MB"


def measure_latency(function: Callable[[], object], repeats: int) -> str:
    return format_latencies([time_function(function, 1).seconds for _ in range(repeats)])


def generate_load(url: str, case_ids: list[str], image: bytes, deadline: float) -> Counter[str]:
    """Send uploads, interventions and case requests until `deadline`, and return the count of each and of errors."""
    client = ApiClient(url)
    counts = Counter[str]()
    while time.monotonic() < deadline and (step := counts.total()) < MAX_REQUESTS_PER_CLIENT:
        case_id = case_ids[step % len(case_ids)]
        try:
            if step % 20 == 0:
                client.upload_image(image)
                counts["upload"] += 1
            elif step % 2:
                client.post_intervention(case_id)
                counts["intervention"] += 1
            else:
                client.request(f"cases/{case_id}")
                counts["view"] += 1
        except (RuntimeError, OSError):
            counts["error"] += 1
    return counts


def benchmark_review_page(scratch_directory: Path) -> Iterator[Row]:
    """Measure the time from a click on the review page to the frame that displays its result."""
    from playwright.sync_api import sync_playwright

    yield "Work", "Result"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        for name in ("skincon", "cub100"):
            yield from measure_large_queue(page, scratch_directory, name)
        yield measure_large_images(page, scratch_directory)


def open_page(page: "Page", url: str) -> None:
    page.goto(url)
    page.wait_for_selector(CASE_SELECTOR)


def measure_large_queue(page: "Page", scratch_directory: Path, name: str) -> Iterator[Row]:
    """Review `QUEUE_SIZE` cases: the rows of the data set `name` repeated, with noise so that none is a duplicate."""
    dataset = read_dataset(name)
    cc.ConceptBottleneck().fit(dataset).save(model_directory := scratch_directory / name)
    indices = np.arange(QUEUE_SIZE) % len(dataset)
    noise = 0.01 * np.random.default_rng(0).standard_normal((QUEUE_SIZE, dataset.features.shape[1]), dtype=np.float32)
    np.save(features := scratch_directory / f"{name}.npy", dataset.features[indices] + noise)
    frame = pd.read_csv(DATA_DIRECTORY / name / "cases.csv")
    frame.iloc[indices].to_csv(table := scratch_directory / f"{name}.csv", index=False)
    dimensions = f"{QUEUE_SIZE:,} cases of {len(dataset.schema)} concepts and {len(dataset.classes)} classes"
    intervention_durations = []
    navigation_durations = []
    with start_review_server(model_directory, table, "--features", features) as (url, _):
        yield f"Opening the page, {dimensions}", str(time_function(lambda: open_page(page, f"{url}?show=clear"), 1))
        for repeat in range(CLICK_REPEATS):
            row = f"#concepts .concept:nth-child({repeat % len(dataset.schema) + 1})"
            button = f"{row} .value-group:last-child .value-button"
            intervention_durations.append(page.evaluate(CLICK_LATENCY_SCRIPT, [button, f"{button}[aria-pressed=true]"]))
            page.wait_for_timeout(300)
            navigation_durations.append(page.evaluate(CLICK_LATENCY_SCRIPT, ["#next-case", CASE_SELECTOR]))
            page.wait_for_timeout(300)
    yield "A reading, saved and redrawn", format_latencies(intervention_durations)
    yield "The next case", format_latencies(navigation_durations)


def measure_large_images(page: "Page", scratch_directory: Path) -> Row:
    """Measure navigation between 12-megapixel images, which the page prefetches during `DWELL_MILLISECONDS`."""
    dataset = read_dataset("breast")
    cc.ConceptBottleneck().fit(dataset).save(model_directory := scratch_directory / "breast")
    (image_directory := scratch_directory / "large").mkdir()
    for path in dataset.paths[:LARGE_IMAGE_COUNT]:
        Image.open(path).convert("RGB").resize((4000, 3000)).save(image_directory / f"{path.stem}.jpg", quality=90)
    durations = []
    with start_review_server(model_directory, image_directory) as (url, _):
        open_page(page, url)
        for _ in range(LARGE_IMAGE_COUNT - 1):
            page.wait_for_timeout(DWELL_MILLISECONDS)
            durations.append(page.evaluate(CLICK_LATENCY_SCRIPT, ["#next-case", CASE_SELECTOR]))
    title = f"The next case with its 12 MP image, after {DWELL_MILLISECONDS // 1000} s on the last"
    return title, format_latencies(durations)
