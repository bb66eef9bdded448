"""Credentials and filter values are never shown."""

import traceback

import numpy as np
import pyarrow as pa
import pytest

import netjoin
from netjoin_workers.core.redaction import redact_secrets

ROWS = np.eye(3)
USERINFOS = ["key:s3 cr3t", "key:s3@cr3t", "key:s3/cr3t", "key:s3@Cr3t/s3?cr3t#s3", "cr3t", "s3 cr3t", "key:cr3t\n"]


@pytest.mark.parametrize("userinfo", [*USERINFOS, "key:123/cr3t"])
def test_userinfo_is_removed(userinfo):
    assert redact_secrets(f"s3://{userinfo}@bucket/name?region=x") == "s3://bucket/name?region=x"
    assert redact_secrets(f"No 'gs://a' or 's3://{userinfo}@bucket/name'.") == "No 'gs://a' or 's3://bucket/name'."


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("https://token@host/a", "https://host/a"),
        ("s3://key:secret@bucket/mail/a@example.org/b", "s3://bucket/mail/a@example.org/b"),
        ("s3://bucket/mail/a@example.org", "s3://bucket/mail/a@example.org"),
        ("gs://anonymous@bucket/a", "gs://anonymous@bucket/a"),
        ("s3://bucket/a?secret_key=s3 c'r&3t&region=x", "s3://bucket/a?region=x"),
    ],
)
def test_the_location_is_kept(uri, expected):
    assert redact_secrets(uri) == expected


@pytest.mark.parametrize("userinfo", USERINFOS)
def test_no_error_shows_credentials(userinfo):
    uri = f"nowhere://{userinfo}@bucket/name"
    calls = [
        lambda: netjoin.join(uri),
        lambda: netjoin.join(ROWS, uri),
        lambda: netjoin.join(ROWS, out=uri),
        lambda: netjoin.join(ROWS, out=[uri]),
        lambda: netjoin.open(uri),
        lambda: netjoin.Index.open(uri),
    ]
    for call in calls:
        with pytest.raises(netjoin.NetjoinError, match="bucket/name") as caught:
            call()
        assert "r3t" not in "".join(traceback.format_exception(caught.value))


def test_the_page_counts_filter_values():
    table = pa.table({"v": list(ROWS), "name": ["alice", "bob", "carol"]})
    page = netjoin.join(table, filters={"left": [("name", "in", ["alice", "bob"]), ("name", "!=", "carol")]}).to_html()
    assert "left: name in (2 values) and name != (1 value)" in page
    assert not any(name in page for name in table["name"].to_pylist())
