import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
from deltalake import CommitProperties, write_deltalake

import headrace
from tests.support.readers import delta_rs

APPENDS = 20


def test_our_writer_and_delta_rs_appending_at_once_on_s3_lose_nothing(s3):
    table = headrace.create_table(s3.url(), "id BIGINT", storage_options=s3.options)
    together = threading.Barrier(2, timeout=120)

    def ours():
        with table, table.sink("ours") as sink:
            for n in range(APPENDS):
                sink.write(pa.table({"id": [n]}))
                prepared = sink.prepare(n)
                together.wait()
                sink.commit(prepared)

    def theirs():
        patient = CommitProperties(max_commit_retries=100)
        for n in range(APPENDS):
            rows = pa.table({"id": [APPENDS + n]})
            together.wait()
            write_deltalake(
                table.location,
                rows,
                mode="append",
                storage_options=s3.delta_rs_options,
                commit_properties=patient,
            )

    with ThreadPoolExecutor(2) as pool:
        for writer in [pool.submit(ours), pool.submit(theirs)]:
            writer.result()
    rows = delta_rs(table.location, storage_options=s3.delta_rs_options)
    assert sorted(row["id"] for row in rows) == list(range(2 * APPENDS))
    assert headrace.open_table(table.location).snapshot().totals().rows == 2 * APPENDS


def test_a_path_table_does_not_read_its_own_commits_back(s3, s3_proxy):
    properties = {"headrace.uniformIceberg": "false"}
    with headrace.create_table(
        s3.bucket(), "id BIGINT", properties=properties, storage_options=s3_proxy.options
    ) as table:
        table.append(pa.table({"id": [0]}))
        s3_proxy.requests.clear()
        result = table.append(pa.table({"id": [1]}))
        assert result.timestamp == table.snapshot().timestamp
    assert [line for line in s3_proxy.requests if line.startswith("GET") and line.endswith(".json")] == []
