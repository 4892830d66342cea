"""Keep a keyed sink that starts on a compacted table from taking an old row of a key for its latest.

Compaction loses the order of arrival in a Z-order, and between files whose times overlap, as those of two
partitions do. Where that order would decide a key, the sink reads the table's commits in place of its snapshot.
If they are gone, it is refused. Any other start runs no Spark job here.
"""

from collections.abc import Collection, Iterator, Sequence

import pyarrow as pa
from pyspark.sql import DataFrame

from headrace.errors import UsageError
from headrace.log.arrival import Span, has_lost_order, replay_start, spans_of
from headrace.log.pieces import pieces_of
from headrace.log.snapshot import Snapshot
from headrace.operations.keyed_spec import KeyedSpec, is_feed
from headrace.pipeline.flows import Flow, Pace
from headrace.pipeline.graph import Motion
from headrace.pipeline.jobs import Context
from headrace.pipeline.relations import CurrentRows, delta_options
from headrace.pipeline.settings import RecordSource, Sink, TableSource
from headrace.protocol.files import add_actions
from headrace.protocol.schema import quote_name
from headrace.spark.failures import explained
from headrace.spark.hidden_columns import with_hidden_column
from headrace.spark.scan import FILE, ROW, read_pieces
from headrace.spark.write import schema_of

_Table = TableSource | Sink


def replayed_tables(context: Context, flow: Flow, emptied: Collection[Flow] = ()) -> dict[str, int]:
    """For a flow that has read nothing yet, return the inputs to read commit by commit, each with its `since_version`.

    The tables of the `emptied` flows are about to be reset, and are not looked at.
    """
    replayed: dict[str, int] = {}
    passed_over = {sink.table.key for each in emptied for sink in each.sinks}
    for sink in flow.sinks if flow.pace is Pace.STREAM else ():
        for node in _snapshots_read(context, sink):
            log = None if node.table.key in passed_over else context.tables.address(node.table).find()
            if log is None or node.name in replayed:
                continue
            head = log.snapshot()
            spans = list(spans_of(add_actions(head.files())))
            if not (has_lost_order(spans) and _has_undecided_key(context, sink, node, head, spans)):
                continue
            if (since := replay_start(head)) is None:
                raise UsageError(
                    f"{sink.name} keeps the row of each key that arrived last, and compaction has lost the order "
                    f"of some keys' rows in {log.name}",
                    "Give the sink a sequence_by that orders a key's rows without ties. It may be a struct of "
                    "several columns.",
                )
            replayed[node.name] = since
    return replayed


def _snapshots_read(context: Context, sink: Sink) -> Iterator[_Table]:
    graph = context.graph
    streams = [node for node in graph.inputs([sink.name]) if graph.motion(node.name) is Motion.STREAM]
    # Beside another stream, a table's rows have no order to keep.
    if sink.options.keyed and not any(isinstance(node, RecordSource) for node in streams):
        for node in streams:
            if isinstance(node, _Table) and not node.table.native:
                options = delta_options(node)
                if options.since_version is None and not options.change_data_feed:
                    yield node


def _has_undecided_key(
    context: Context, sink: Sink, node: _Table, head: Snapshot, spans: Sequence[Span]
) -> bool:
    given = context.plan.columns[sink.name]
    if is_feed(given):
        return False
    with explained():
        rows = with_hidden_column(_LocatedRows(context, sink, node, head).result(sink), FILE)
        # After an aggregate or a join of streams, nothing arrives in a file's order.
        if not schema_of(rows).find(FILE):
            return False
        rows = with_hidden_column(rows, ROW)
        times = pa.table(list(zip(*spans, strict=True)), names=[FILE, "first", "last", "reordered"])
        spec = sink.options.keyed_spec().resolved(given)
        return not _undecided(rows, context.spark.createDataFrame(times), spec, given.names).isEmpty()


def _undecided(rows: DataFrame, times: DataFrame, spec: KeyedSpec, columns: Sequence[str]) -> DataFrame:
    """Return the rows that lose to another of their key by arrival alone, and may have come after it."""
    sequence = quote_name(spec.sequence_by) if spec.sequence_by else "0"
    events = rows.selectExpr(
        f"struct({', '.join(map(quote_name, spec.keys))}) AS key",
        f"{sequence} AS sequence",
        f"xxhash64(to_json(struct({', '.join(map(quote_name, columns))}))) AS content",
        FILE,
        ROW,
    ).join(times.hint("broadcast"), FILE)
    rivals = "PARTITION BY key, sequence" if spec.history else "PARTITION BY key"
    winner = f"max(struct(sequence, last, {FILE} AS file, {ROW}, first, reordered, content)) OVER ({rivals}) AS winner"
    return events.selectExpr("*", winner).where(
        "sequence <=> winner.sequence AND content != winner.content "
        f"AND IF({FILE} = winner.file, winner.reordered, last > winner.first)"
    )


class _LocatedRows(CurrentRows):
    """One table's rows carry the name of their file, out of the query's sight."""

    def __init__(self, context: Context, sink: Sink, node: _Table, head: Snapshot) -> None:
        super().__init__(context.spark, context.graph, context.plan.files, context.tables, [sink.name])
        self._located, self._head = node.name, head

    def _table(self, node: _Table) -> DataFrame:
        if node.name != self._located:
            return super()._table(node)
        head = self._head
        return read_pieces(self.spark, head, lambda _: pieces_of(head.files()), located=True).drop(FILE, ROW)
