"""A Spark streaming query that feeds one Delta table, or several in one transaction, exactly once."""

import os
from collections.abc import Callable, Sequence

from pyspark.sql import DataFrame, SparkSession

from headrace.connectors.batch_report import BatchReport
from headrace.connectors.stream_batches import BatchWriter, Target
from headrace.connectors.stream_checkpoint import Standing
from headrace.connectors.stream_query import CheckpointedStream
from headrace.errors import SchemaError
from headrace.log.change import Change
from headrace.log.commit import commit_together
from headrace.log.identity import Progress, restarted
from headrace.log.interface import Log
from headrace.log.snapshot import Snapshot
from headrace.log.staged import StagedSnapshot
from headrace.maintenance.delta import delta_tasks
from headrace.maintenance.tasks import Task
from headrace.operations.alter import redefinition, set_properties
from headrace.operations.keyed import check_keyed
from headrace.operations.writes import check_can_write
from headrace.protocol.evolve import evolved
from headrace.protocol.fit import check_fits, check_partitioning

__all__ = ["SinkStream", "Target", "check_fit"]


class SinkStream(CheckpointedStream):
    def __init__(
        self,
        name: str,
        targets: Sequence[Target],
        checkpoint: str | os.PathLike[str],
        *,
        inputs: Sequence[str] = (),
        on_batch: Callable[[BatchReport], None] | None = None,
        way_out: str | None = None,
    ) -> None:
        sinks = {target.name: target.options for target in targets}
        super().__init__(name, sinks, checkpoint, inputs=inputs, on_batch=on_batch, way_out=way_out)
        self._targets = list(targets)
        self._tables: list[tuple[Target, Snapshot]] = []
        self._logs: list[Log] = []

    def _find_tables(self) -> dict[str, Standing | None]:
        logs = [(target, target.address.find()) for target in self._targets]
        self._tables = [(target, self._held(target, log).snapshot()) for target, log in logs if log]
        found = {target.name: _standing(target, table) for target, table in self._tables}
        return {target.name: found.get(target.name) for target in self._targets}

    def _check_tables(self) -> None:
        for target, table in self._tables:
            check_can_write(table)
            check_fit(target, table)

    def _empty_tables(self, writer: int) -> None:
        if self._tables:
            commit_together([(table.log, _emptied(target, table, writer)) for target, table in self._tables])

    def _open_tables(self) -> dict[str, Standing]:
        self._logs = [
            self._held(t, t.address.find() or t.address.open_or_create(t.options.definition(t.schema)))
            for t in self._targets
        ]
        opened = {}
        for target, log in zip(self._targets, self._logs, strict=True):
            set_properties(log, target.options.table_properties())
            opened[target.name] = _standing(target, log.snapshot())
        return opened

    def _begin(self, writer: int, *, complete: bool) -> None:
        self._batches = BatchWriter(self._targets, self._logs, writer, complete=complete)

    def _write(self, rows: DataFrame, batch: int) -> list[BatchReport]:
        return self._batches.write(rows, batch, self._checkpoint.digest(batch))

    def _tasks(self, spark: SparkSession) -> list[Task]:
        return [
            task
            for target, log in zip(self._targets, self._logs, strict=True)
            for task in delta_tasks(log, lambda: spark, keyed=target.options.keyed)
        ]

    def _held(self, target: Target, log: Log) -> Log:
        self._lock(target.name, log.store)
        return log


def _standing(target: Target, table: Snapshot) -> Standing:
    return Standing(table.metadata.id, Progress.of(target.name, table))


def check_fit(target: Target, table: Snapshot) -> None:
    options = target.options
    if options.schema_evolution:
        wider = evolved(table.metadata, options.stored(target.schema), table.log.name)
        table = StagedSnapshot(table, [wider])
    if options.keyed:
        check_keyed(target.schema, options.keyed_spec(), table)
    else:
        check_fits(target.schema, table.schema, table.log.name)
    check_partitioning(target.options.partition_by, table.layout, table.log.name)


def _emptied(target: Target, table: Snapshot, writer: int) -> Change:
    try:
        check_fit(target, table)
        actions = []
    except SchemaError:
        actions = redefinition(
            table, target.options.definition(target.schema).metadata(replacing=table.metadata)
        )
    actions += restarted(target.name, table, writer)
    return Change(operation="RESET", parameters={"sink": target.name}, actions=actions, replaces_all=True)
