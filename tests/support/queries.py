"""Queries, and the tables that each reads."""

READS = [
    ("SELECT a, b FROM t, u x LEFT JOIN `v w` ON f(a, b) = 1, z ORDER BY a, b", ["t", "u", "v w", "z"]),
    ("select 'from a 🙂' /* from b */ from order -- from c", ["order"]),
    ("SELECT extract(day FROM d), trim(BOTH 'x' FROM s), a IS NOT DISTINCT FROM b FROM t", ["t"]),
    (
        "SELECT (SELECT max(x) FROM u), y FROM (SELECT * FROM t) s, v WHERE y IN (SELECT 1 FROM w)",
        ["u", "t", "v", "w"],
    ),
    ("SELECT * FROM ((t JOIN u USING (a, b)) JOIN v)", ["t", "u", "v"]),
    ("WITH a AS (SELECT * FROM t), b (x, y) AS (SELECT * FROM a) SELECT * FROM b, c", ["t", "c"]),
    ("WITH t AS (SELECT * FROM t) SELECT * FROM t", ["t"]),
    ("SELECT * FROM (WITH a AS (SELECT 1) SELECT * FROM a), a", ["a"]),
    ("WITH RECURSIVE r AS (SELECT 1 UNION ALL SELECT * FROM r) SELECT * FROM r", []),
    ("SELECT * FROM range(3), VALUES (1), (2) AS v(x)", []),
    ("SELECT /*+ BROADCAST(u) */ * FROM t LATERAL VIEW explode(m) e AS k, v", ["t"]),
    ("SELECT * FROM t UNION ALL TABLE u", ["t", "u"]),
    ("SELECT _source.table AS t, 1 AS table FROM raw", ["raw"]),
    ("SELECT * FROM a JOIN b ON a.window = b.window, c", ["a", "b", "c"]),
    ("SELECT a, t(1), (SELECT 1 FROM t) FROM u GROUP BY a HAVING EXISTS (TABLE v)", ["t", "u", "v"]),
    ("FROM t, LATERAL (SELECT * FROM u) |> JOIN v USING (a)", ["t", "u", "v"]),
]
