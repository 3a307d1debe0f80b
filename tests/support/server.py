"""Helpers that run the review server in the test's process."""

import csv
import io
import shutil

import pandas as pd
from fastapi.testclient import TestClient

from clearcbm.server.app import create_app
from clearcbm.server.queue import ReviewQueue


def create_review_app(model, inputs, store_directory, token=None, blind=False, **input_options):
    return create_app(ReviewQueue(model, list(map(str, inputs)), store_directory, **input_options), token, blind)


def create_client(*args, **kwargs):
    """Return a test client for `create_review_app(*args, **kwargs)`."""
    return TestClient(create_review_app(*args, **kwargs), base_url="http://localhost")


def parse_export(content):
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))


def fetch_export(client):
    return parse_export(client.get("/api/export").content)


def copy_table_with_images(image_model, directory, row_count=6, **columns):
    """Copy `row_count` annotated rows and their images to `directory`, set `columns`, and return the table's path."""
    frame = pd.read_csv(image_model.table, dtype=str).dropna()[:row_count].assign(**columns)
    (directory / "images").mkdir(parents=True)
    for image in frame.image:
        shutil.copy(image_model.table.parent / image, directory / image)
    frame.to_csv(directory / "cases.csv", index=False)
    return directory / "cases.csv"
