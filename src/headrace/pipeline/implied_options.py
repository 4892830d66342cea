"""The options that sources and sinks get from their part in the pipeline, and not from their own statement."""

from dataclasses import fields, replace
from typing import Any

from headrace.connectors.delta_options import DeltaSinkOptions, FullRefreshOptions, UpstreamOptions
from headrace.connectors.source_options import AppendOnlySourceOptions, NativeSourceOptions
from headrace.pipeline.checks.change_hops import ChangeHops
from headrace.pipeline.definitions import Query, SelectDefinition
from headrace.pipeline.graph import Graph, Motion, Node, Reader
from headrace.pipeline.relations import Relations
from headrace.pipeline.settings import Sink, TableSource, TopicSink
from headrace.protocol.schema import StructType, nested_types
from headrace.spark.plans import shape_of

# After anything else, * multiplies.
_BEFORE_A_STAR = ("SELECT", "DISTINCT", "ALL", ",", ".", "(")


def taking_columns(node: Node) -> Node:
    """A full refresh replaces every row, so no stored row holds its table to the old columns."""
    if not (isinstance(node, Sink) and node.full_refresh):
        return node
    options = replace(node.options, schema_evolution=True)
    if isinstance(options, DeltaSinkOptions):
        options = FullRefreshOptions(**_values(options, DeltaSinkOptions))
    return replace(node, options=options)


def labelled(sink: Sink, hops: ChangeHops, *, emptied: bool) -> Sink:
    """Have a Delta sink that stores changes say so in its table's properties."""
    if sink.table.native or isinstance(sink, TopicSink):
        return sink
    if not (added := hops.properties(sink, emptied=emptied)):
        return sink
    return replace(
        sink, options=replace(sink.options, properties={**added, **(sink.options.properties or {})})
    )


def evolving_first(sink: Sink, graph: Graph) -> Sink:
    options = sink.options
    if type(options) is DeltaSinkOptions and options.schema_evolution and sink in graph.upstream(graph.reads):
        return replace(sink, options=UpstreamOptions(**_values(options, DeltaSinkOptions)))
    return sink


def past_new_columns(source: TableSource, graph: Graph, columns: StructType) -> TableSource:
    """A table's new column matters only to a query that takes all of them, or a struct that could gain a field."""
    if "on_new_column" in source.written:
        return source
    queries = [
        n.query for n in graph.nodes.values() if isinstance(n, Reader) and source.name in graph.reads[n.name]
    ]
    has_structs = any(isinstance(type_, StructType) for f in columns for type_ in nested_types(f.type))
    if has_structs or (source.columns is None and any(map(_takes_all, queries))):
        return source
    return replace(source, options=replace(source.options, on_new_column="ignore"))


def _takes_all(query: Query) -> bool:
    words = [fragment.sql.upper() for fragment in query.fragments]
    text = " ".join(words).replace("COUNT ( * )", "")
    return words[0] == "FROM" or "TABLE" in words or any(f"{before} *" in text for before in _BEFORE_A_STAR)


def stopping_at_updates(source: TableSource, graph: Graph, streams: Relations) -> TableSource:
    """Hudi gives an updated row again. Unless that was asked for, only an upsert or a printout may take it."""
    options = source.options
    if not isinstance(options, NativeSourceOptions) or options.bounded or options.repeats_rows:
        return source
    for reader in graph.nodes.values():
        if isinstance(reader, Sink | SelectDefinition) and graph.feed(reader.name) is Motion.STREAM:
            if all(node.name != source.name for node in graph.inputs([reader.name])) or (
                isinstance(reader, Sink) and reader.full_refresh
            ):
                continue
            if (isinstance(reader, Sink) and not reader.options.keyed) or shape_of(
                streams.result(reader)
            ).state:
                return replace(
                    source, options=AppendOnlySourceOptions(**_values(options, NativeSourceOptions))
                )
    return source


def _values(options: object, kind: Any) -> dict[str, Any]:
    return {declared.name: getattr(options, declared.name) for declared in fields(kind)}
