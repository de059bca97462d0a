"""Finds which tables a database has. A file from version 0.2.0 lacks the newer ones."""

import sqlite3


def has_table(connection: sqlite3.Connection, name: str) -> bool:
    return bool(connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [name]).fetchone())
