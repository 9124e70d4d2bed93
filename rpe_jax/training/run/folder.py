"""The files of a run. Reading them needs no model and imports nothing that they name."""

import contextlib
import dataclasses
import io
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from rpe_jax._files import locked, reading, user_path, write_atomically, write_json
from rpe_jax._text import csv_lines, for_excel
from rpe_jax.data import DataRecord, Schema
from rpe_jax.training.migrations import FORMAT_VERSION, FileKind, upgraded
from rpe_jax.training.options.plan import Plan

_BESIDE_PLAN = {"format_version", "requested", "reading", "versions", "constant", "metric"}
_UNKNOWN_OPTION = "It has an option missing or one that this rpe_jax does not know. Restore it, or upgrade rpe_jax."


class RunFolder:
    """The files that docs/training.md lists. `result.json` is written last."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = user_path(path)
        self.checkpoints = self.path / "checkpoints"

    def config(self) -> dict[str, Any] | None:
        """`config.json`, or None if no run has started here."""
        return read_record(self.path, "config", "Restore it from a copy, or train into a new folder.", "model")

    def plan(self, config: dict[str, Any], encoding: str | None) -> Plan:
        """Return the plan in `config.json`. Users' own encodings are imported only if `encoding` names them."""
        with reading(self.path / "config.json", _UNKNOWN_OPTION):
            if unknown := config.keys() - _BESIDE_PLAN - {field.name for field in dataclasses.fields(Plan)}:
                raise KeyError(min(unknown))
            return Plan.from_json(config, named=[encoding])

    def schema(self, config: dict[str, Any]) -> Schema:
        """Return how the run read its data."""
        with reading(self.path / "config.json", _UNKNOWN_OPTION):
            return Schema.from_json(config["reading"])

    def data_record(self, config: dict[str, Any]) -> DataRecord:
        with reading(self.path / "config.json", _UNKNOWN_OPTION):
            return DataRecord(**config["dataset"])

    def result(self) -> dict[str, Any] | None:
        """`result.json`, or None if the run has not finished."""
        fix = "Delete it and run the same command: it is made again from the last checkpoint."
        return read_record(self.path, "result", fix, "steps")

    def metrics(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`, one for each finished epoch."""
        path = self.path / "metrics.jsonl"
        with reading(path):
            lines = path.read_text(encoding="utf-8-sig").splitlines() if path.exists() else []
            return [upgraded(json.loads(line), "epoch", path) for line in lines if line.strip()]

    def seen(self) -> np.ndarray | None:
        """The hashes of the training and validation examples, if the run has stored them."""
        path = self.path / "seen.npy"
        with reading(path, "Restore it from a copy, or delete it."):
            return np.load(path) if path.exists() else None

    def write_seen(self, hashes: np.ndarray) -> None:
        content = io.BytesIO()
        np.save(content, hashes)
        write_atomically(self.path / "seen.npy", content.getvalue())

    def write_columns(self, name: str, columns: dict[str, list[Any]]) -> None:
        table = csv_lines([columns, *zip(*columns.values(), strict=True)])
        write_atomically(self.path / name, for_excel(table))

    def write_config(self, record: dict[str, Any]) -> None:
        write_json(self.path / "config.json", {"format_version": FORMAT_VERSION, **record})

    def keep_metric(self, name: str | None) -> str | None:
        """Store the metric by which the run is judged, if one is named, and return the one that is stored."""
        record = self.config() or {}
        if name is not None and name != record.get("metric"):
            self.write_config(record | {"metric": name})
        return name or record.get("metric")

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        """Replace the file, so that after a kill it never repeats or loses an epoch."""
        lines = (json.dumps({"format_version": FORMAT_VERSION, **row}) + "\n" for row in rows)
        write_atomically(self.path / "metrics.jsonl", "".join(lines))

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Create the folder, and hold it against other processes."""
        busy = f"Another process is training in {self.path}. Wait for it, stop it, or choose another folder."
        return locked(self.path, busy)


def read_record(folder: Path, kind: FileKind, advice: str, required: str) -> dict[str, Any] | None:
    """Return a folder's `KIND.json` in today's format, or None if there is none. It must have the `required` key."""
    path = folder / f"{kind}.json"
    with reading(path, advice):
        try:
            record = upgraded(json.loads(path.read_bytes()), kind, path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if required not in record:
            raise KeyError(required)
    return record
