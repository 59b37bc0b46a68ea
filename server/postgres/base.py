"""One writer at a time, JSON that keeps its order, and text that can always be stored."""

import json
import re
from contextlib import suppress
from typing import Any

from django.db import Error
from django.db.backends.postgresql import base, operations
from psycopg import OperationalError
from psycopg.abc import Buffer
from psycopg.adapt import AdaptersMap, Dumper
from psycopg.types.string import TextLoader

WRITER_LOCK = int.from_bytes(b"muster-w")

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


class _AnyText(Dumper):
    """PostgreSQL refuses NUL. It can come in any URL, and in whatever a task or a back end says."""

    def dump(self, obj: str) -> Buffer:
        return _UNSTORABLE.sub("\ufffd", obj).encode()


class DatabaseOperations(operations.DatabaseOperations):
    def adapt_json_value(self, value: Any, encoder: type[json.JSONEncoder] | None) -> str:
        return json.dumps(value, cls=encoder)


class DatabaseWrapper(base.DatabaseWrapper):
    ops_class = DatabaseOperations
    # jsonb sorts keys, and the order of a job's roles decides its ranks. json has no `=` and no `has_key`.
    data_types = base.DatabaseWrapper.data_types | {"JSONField": "json"}

    transaction_mode = "IMMEDIATE"
    """As on SQLite. A DEFERRED transaction only reads, sees one moment, and takes no lock."""

    def get_connection_params(self) -> dict[str, Any]:
        params = super().get_connection_params()
        adapters = params["context"] = AdaptersMap(params["context"])
        adapters.register_dumper(str, _AnyText)
        adapters.register_loader("json", TextLoader)
        return params

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        connection = super().get_new_connection(conn_params)
        if self.pool:
            try:
                self.pool.check_connection(connection)
            except OperationalError:
                # After a restart all are dead, and the pool's own check would pause longer for each.
                self.pool.putconn(connection)
                self.pool.check()
                return super().get_new_connection(conn_params)
        return connection

    def ensure_connection(self) -> None:
        # Django reconnects only between requests, and the observers' loops have none.
        if self.connection is not None and self.connection.broken and not self.in_atomic_block:
            self.close()
        super().ensure_connection()

    def _start_transaction_under_autocommit(self) -> None:
        try:
            with self.wrap_database_errors:
                self.connection.execute(self._begin())
        except Error:
            with suppress(Error):
                self.rollback()
            raise

    def _begin(self) -> str:
        if self.transaction_mode == "DEFERRED":
            return "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
        # A writer that froze, between statements or while it read a reply, is cut off for the others' sake.
        frozen = self.settings_dict["FROZEN_WRITER_SECONDS"]
        return (
            "BEGIN ISOLATION LEVEL READ COMMITTED;"
            f"SET LOCAL idle_in_transaction_session_timeout = '{frozen}s';"
            f"SET LOCAL tcp_user_timeout = '{frozen}s';"
            f"SET LOCAL lock_timeout = '{3 * frozen}s';"
            f"SELECT pg_advisory_xact_lock({WRITER_LOCK})"
        )
