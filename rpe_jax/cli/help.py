"""A command's `--help`: its flags in groups, with the defaults that a run really gets."""

import contextlib
import dataclasses
import os
import shutil
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import docstring_parser
import tyro

# The groups, in the order shown. A command shows those of its flags; a flag that is in none comes first.
GROUPS = {
    "common": """data task encoding encodings architecture architectures seed seeds preset epochs metric out json
        dry_run""",
    "study": "learning_rates probes timing workers",
    "data": """data_dir validation_fraction test_fraction folds fold group_column spellings labels text_encoding
        skip_test""",
    "image": """resolution coordinates skip_unreadable channel_axis volumes ignore_class patch_size stem positions
        depth_as depth_channel crop_padding flip random_erasing mixup cutmix mix_probability""",
    "text": "context contexts scaling tokenizer",
    "table": """sheet example_column position_columns label_column label_columns feature_columns category_columns
        variable_column value_column split_column missing_values decimal date_order time_format""",
    "molecule": "xyz_properties ignore_cell",
    "position": """position_unit position_origin max_tokens rotate position_shift position_jitter position_rescale
        rotary_defaults share_encoding attention_radius attention_neighbours""",
    "model": "embed_dim depth num_heads mlp_ratio token_mixer channel_mixer series_patch pool dropout stochastic_depth",
    "optimiser": """max_steps keep batch_size optimizer learning_rate schedule warmup weight_decay clip_norm
        label_smoothing class_weights rational_l2""",
    "pretrained": "pretrained tune added_rate_factor fade_table",
    "machine": "devices dtype tensorboard coordinator num_processes process_id",
    "cluster": "executor partition account gpus time memory_gb",
}
_GROUP_OF = {name: group for group, names in GROUPS.items() for name in names.split()}
_FEWEST_FLAGS_TO_GROUP = 12
_WIDEST = 120


def print_help(name: str, arguments: type, defaults: Mapping[str, Any]) -> None:
    """Print the help of a command whose flags are this dataclass's fields, and exit.

    The class may have a `described_defaults()`, which says by field what a None stands for.
    """
    fields = [field for field in dataclasses.fields(arguments) if field.init]
    types = typing.get_type_hints(arguments, include_extras=True)
    described_defaults = getattr(arguments, "described_defaults", dict)()
    texts = {}
    for base in filter(dataclasses.is_dataclass, reversed(arguments.__mro__)):
        texts |= {each.arg_name: each.description for each in docstring_parser.parse_from_object(base).params}

    def described(field: dataclasses.Field[Any]) -> tuple[str, Any, Any]:
        """Return a field for `make_dataclass`, with its help."""
        text = texts.get(field.name) or ""
        default = defaults.get(field.name, field.default)
        hint = "" if default in (None, ()) else None  # what follows the text. With None, tyro shows the default
        if hint is not None and field.name in described_defaults and "default" not in text.lower():
            hint = f"(default: {described_defaults[field.name]})"
        flag = tyro.conf.arg(help=text, help_behavior_hint=hint)
        return field.name, Annotated[types[field.name], flag], dataclasses.field(default=default)

    members: dict[str, list[Any]] = {group: [] for group in GROUPS}
    order = list(_GROUP_OF)
    for field in sorted(fields, key=lambda field: order.index(field.name) if field.name in order else -1):
        members[_GROUP_OF.get(field.name, "common")].append(described(field))
    own = members.pop("common")
    for group, grouped in members.items():
        if len(fields) < _FEWEST_FLAGS_TO_GROUP:
            own += grouped
        elif grouped:
            part = dataclasses.make_dataclass(group, grouped, kw_only=True, namespace={"__doc__": " "})
            own.append((f"{group}_", Annotated[part, tyro.conf.arg(name=group)]))
    shown = dataclasses.make_dataclass("Help", own, kw_only=True, namespace={"__doc__": arguments.__doc__})
    with _one_column():
        tyro.cli(shown, prog=name, args=["--help"], config=(tyro.conf.DisallowNone, tyro.conf.OmitArgPrefixes))


@contextlib.contextmanager
def _one_column() -> Iterator[None]:
    """Narrow a wide terminal, in which tyro would put the groups side by side and out of order."""
    before = os.environ.get("COLUMNS")
    os.environ["COLUMNS"] = str(min(shutil.get_terminal_size().columns, _WIDEST))
    try:
        yield
    finally:
        del os.environ["COLUMNS"]
        if before is not None:
            os.environ["COLUMNS"] = before
