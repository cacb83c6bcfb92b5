"""The transfer example, with a script for its model."""

import re
import sqlite3
from contextlib import closing

from support.processes import ROOT

TRANSFER = ROOT / "definitions/transfer"


def understand(request):
    found = re.search(r"([\d.]+) from (\d+) to (\d+)", request["messages"][-1]["content"])
    amount, source, target = found.groups() if found else (0, None, None)
    return {"source": source, "target": target, "amount": float(amount)}


def rows(database, sql):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(sql).fetchall()


def transfers(folder):
    return rows(folder / "ledger.db", "SELECT source, target, cents FROM transfers")
