-- A pipeline of the first release. Later releases must carry it on as it is.
CREATE SOURCE raw (id BIGINT, region STRING, amount DECIMAL(12,2), ts TIMESTAMP)
WITH (type = 'json', location = 'orders', on_bad_record = 'dead_letter',
      watermark_column = 'ts', watermark_delay = '10 minutes');
CREATE SOURCE shipments (id BIGINT, ts TIMESTAMP)
WITH (type = 'json', location = 'shipments', watermark_column = 'ts', watermark_delay = '10 minutes');
CREATE SOURCE visits_in WITH (type = 'csv', location = 'visits');
CREATE SOURCE parcels_in (id BIGINT, day DATE) WITH (type = 'parquet', location = 'parcels');
CREATE SOURCE regions_in (region STRING, name STRING) WITH (type = 'csv', location = 'regions', mode = 'batch');
CREATE SOURCE postgres (id BIGINT, tier STRING) WITH (type = 'json', location = 'postgres', envelope = 'debezium');
CREATE SOURCE mysql (id BIGINT, tier STRING) WITH (type = 'json', location = 'mysql', envelope = 'debezium');

CREATE SINK regions AS SELECT * FROM regions_in;
CREATE SINK orders WITH (partition_by = 'region') AS SELECT * FROM raw;
CREATE SINK at_path WITH (location = 'at_path', divert_unless.positive = 'amount > 0')
AS SELECT id, amount, name FROM raw JOIN regions USING (region);
CREATE SINK in_iceberg WITH (type = 'iceberg', warehouse = 'warehouse') AS SELECT id FROM raw;
CREATE SINK visits AS SELECT * FROM visits_in;
CREATE SINK even WITH (commit_group = 'parcels') AS SELECT * FROM parcels_in WHERE id % 2 = 0;
CREATE SINK odd WITH (commit_group = 'parcels') AS SELECT * FROM parcels_in WHERE id % 2 = 1;

CREATE SINK unique_orders AS SELECT DISTINCT id, ts FROM raw;
CREATE SINK hourly AS SELECT window.start AS hour, count(*) AS n FROM raw GROUP BY window(ts, '1 hour');
CREATE SINK shipped AS SELECT raw.id FROM raw
JOIN shipments s ON s.id = raw.id AND s.ts BETWEEN raw.ts AND raw.ts + INTERVAL 1 HOUR;
CREATE SINK revenue WITH (write_mode = 'upsert', keys = 'region')
AS SELECT region, sum(amount) AS total FROM orders GROUP BY region;
CREATE SINK largest WITH (refresh = 'full') AS SELECT max(id) AS id FROM orders;

CREATE SINK customers WITH (write_mode = 'upsert', keys = 'id', deletion_vectors = true, change_data_feed = true)
AS SELECT * FROM postgres;
CREATE SINK tiers WITH (write_mode = 'scd2', keys = 'id') AS SELECT * FROM postgres;
CREATE SINK members WITH (write_mode = 'upsert', keys = 'id', location = 'members') AS SELECT * FROM mysql;
CREATE SOURCE customer_changes WITH (type = 'delta', table = 'customers', change_data_feed = true);
CREATE SINK replica WITH (write_mode = 'upsert', keys = 'id') AS SELECT * FROM customer_changes;
