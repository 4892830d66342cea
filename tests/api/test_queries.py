from datetime import UTC, datetime

import pyarrow as pa
import pytest

from tests.support.readers import frame_rows


@pytest.mark.core
def test_a_stream_with_its_own_watermark_warns_of_late_rows(spark, lake, tmp_path, caplog):
    events, once = (lake.create_table(name, "id BIGINT, ts TIMESTAMP") for name in ("events", "once"))
    for hour in (12, 9):
        assert "behind its watermark" not in caplog.text
        events.append(pa.table({"id": [hour], "ts": [datetime(2024, 1, 1, hour, tzinfo=UTC)]}))
        rows = events.read_stream(spark).withWatermark("ts", "10 minutes").dropDuplicates()
        once.write_stream(rows, tmp_path / "checkpoint", once=True).awaitTermination()
    assert frame_rows(once.read(spark).select("id")) == [{"id": 12}]
    assert "behind its watermark, 1 at least" in caplog.text
