"""What a stored run would know of a data set, without any training."""

import json

from rpe_jax.data import DataOptions, DataRecord, Schema, TrainedData, complete_schema
from rpe_jax.data.formats import open_reader
from rpe_jax.data.schema import Request


def trained_on(data, validation_fraction=0.1):
    stored = json.loads(json.dumps(complete_schema(data, depth_channel=False).to_json()))
    return TrainedData(DataRecord.of(data, validation_fraction), Schema.from_json(stored), data._seen_hashes)


def read_raw(path, **options):
    """Return a reader's examples, before they are split and their features prepared."""
    request = Request(options=DataOptions(**options))
    reader = open_reader(path, request.options)
    return reader.read(reader.infer(request))
