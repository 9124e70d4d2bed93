"""From what a user asks for to a plan. `merged_options` is the one place where options meet."""

import dataclasses
import math
import statistics
from collections.abc import Iterable
from typing import Any

from rpe_jax._errors import UsageError, require_choice, require_extra
from rpe_jax._sizes import (
    Size,
    common_divisors,
    nearest_multiple,
    parse_size,
    patch_grid,
    size_spec,
    small_patch_size,
    suitable_size,
)
from rpe_jax.data import (
    DATASETS,
    INPUT_KINDS,
    Augmentation,
    DataRecord,
    Dataset,
    ImageSchema,
    Preprocessing,
    Split,
    TokenSchema,
    complete_schema,
    require_depth_channel,
)
from rpe_jax.encodings import Distance, Encoding, encoding, parts_of, resolve_encoding
from rpe_jax.engine import OptimizerOptions, fitted_task
from rpe_jax.nn import ARCHITECTURES, ModelConfig, Options, architecture_options, takes_depth, with_listed_depth
from rpe_jax.pretrained import OPTIONS as PRETRAINED_OPTIONS
from rpe_jax.pretrained import adapted_config, pretrained_info, require_trainable, with_guessed_normalisation
from rpe_jax.tasks import METRICS, LossOptions, Task, task_class
from rpe_jax.training.options.config import PLACEMENT, ExperimentConfig, TrainingFlags
from rpe_jax.training.options.plan import Plan
from rpe_jax.training.options.presets import PRESETS, PresetRequest

_EXAMPLES_AT_ONCE = 256


def requested_options(config: ExperimentConfig) -> Options:
    """Return the options that the user set, and that bear on the result."""
    return {name: value for name, value in vars(config).items() if value is not None and name not in PLACEMENT}


def check_names(config: ExperimentConfig) -> None:
    """Refuse a misspelt name or a missing extra before any data is loaded."""
    require_choice("preset", config.preset, PRESETS)
    require_choice("architecture", config.architecture or "vit", ARCHITECTURES)
    if config.tensorboard:
        require_extra("tensorboardX", "tensorboard")
    if config.task is not None:
        task_class(config.task)
    if config.metric is not None:
        require_choice("metric", config.metric, METRICS)
    resolve_encoding("none" if config.encoding is None else config.encoding, config.rotary_defaults or "")
    for name in ("tune", "added_rate_factor", "fade_table"):
        if getattr(config, name) is not None and not config.pretrained:
            raise UsageError(f"{name} applies to a pretrained model. Name one with --pretrained, or leave it out.")


def wanted_resolution(flags: TrainingFlags) -> Size | None:
    """Return the size that the user, the pretrained model or the preset asks images to have."""
    if flags.resolution is None and flags.pretrained is not None:
        return pretrained_info(flags.pretrained).size
    size = flags.resolution or PRESETS[flags.preset].resolution
    return None if size is None else parse_size(size)


def merged_options(user: Options, dataset: Dataset, resolution: Size | None) -> Options:
    """Merge all options. Later ones win: the architecture's, the data's, the preset's or fine-tuning's, the user's."""
    from_data = dataset.train.kind.stem_options(dataset.train.examples(), dataset.grid, resolution)
    from_data |= dataset.make_task().head_options()
    if "pretrained" in user:
        recipe = _fine_tuning_options(user, dataset)
    else:
        recipe = _preset_options(user, dataset, resolution)
    from_data["keep"] = default_keep(dataset)
    chosen = from_data | recipe | with_listed_depth(user)
    architecture = chosen.setdefault("architecture", "vit")
    options = architecture_options(architecture, chosen)
    is_off_grid = dataset.train.positions is not None and dataset.grid is None
    if is_off_grid and "encoding" not in user and options["encoding"] == "learned":
        options["encoding"] = "sinusoidal"  # it is added to the inputs too, and takes any position
    return options


def default_keep(dataset: Dataset) -> str:
    """The recipes for built-in data are tuned to end at their best."""
    is_built_in = dataset.name in DATASETS and dataset.reading.source is not None
    return "best" if len(dataset.validation) and not is_built_in else "last"


def make_plan(config: ExperimentConfig, dataset: Dataset) -> Plan:
    """Resolve every option, and refuse any of the user's that has no effect."""
    check_names(config)
    user = requested_options(config)
    if config.patch_size is not None:
        user["patch_size"] = config._patch_size
    _require_suited(user, dataset)
    dataset.make_task().metric(config.metric)
    resolution = _resolution(config, dataset)
    options = merged_options(user, dataset, resolution)
    resolved = resolve_encoding(options["encoding"], options.get("rotary_defaults", ""))
    options |= _depth_options(config, resolved, dataset)
    require_whole_positions(resolved, dataset.name, dataset.train, dataset.validation, dataset.test)
    if config.pretrained is None:
        model, preprocessing = _new_model(options, resolved, dataset)
    else:
        assert resolution is not None
        for name in sorted(_fields_of(ModelConfig, user).keys() - {"encoding", *PRETRAINED_OPTIONS}):
            raise UsageError(f"The pretrained model decides {name}. Leave it out.")
        model, preprocessing = _pretrained_model(options, resolved, resolution, dataset)
    task = fitted_task(dataset, LossOptions(**_among(options, LossOptions._fields)))
    plan = Plan(
        **_fields_of(Plan, options),
        optimization=OptimizerOptions(**_fields_of(OptimizerOptions, options)),
        augmentation=Augmentation(**_fields_of(Augmentation, options)),
        preprocessing=preprocessing,
        model=dataclasses.replace(model, num_heads=model.dims.num_heads),
        dataset=DataRecord.of(dataset, config.validation_fraction),
        task_fields=_task_fields(task),
    )
    grid = _target_grid(dataset)
    if grid is not None and patch_grid(model.image_shape, model.patch_size) != grid:
        raise UsageError(
            f"{dataset.name} has targets for {size_spec(grid, ' x ')} patches, but a patch size of "
            f"{model.patch_size} cuts {size_spec(model.image_shape, ' x ')} pixels otherwise. "
            "Leave out the patch size and the resolution."
        )
    return _with_geometry(plan, dataset)


def _depth_options(config: ExperimentConfig, used: Encoding, dataset: Dataset) -> Options:
    """Choose the use of depth. In a study, an encoding that takes no third coordinate goes without it."""
    if not (dataset._has_depth_map or config.depth_channel):
        return {}
    can_take = takes_depth(used)
    if config.pretrained is not None and "rotate" in encoding(pretrained_info(config.pretrained).config.encoding).hooks:
        can_take = False  # its own rotation has two coordinates
    wanted = config.depth_as or ("coordinate" if config.depth_channel else "both")
    is_asked_for = config._refuses_idle_options and (config.depth_as or config.depth_channel)
    if not can_take and not is_asked_for:
        return {"depth_as": {"both": "channel", "coordinate": "none"}.get(wanted, wanted)}
    return {} if config.depth_channel else {"depth_as": wanted}


def require_effect(config: ExperimentConfig, plan: Plan) -> None:
    """Refuse options of the encoding that this run's cannot use. In a study, other variants may use them."""
    if not config._refuses_idle_options:
        return
    hooks = encoding(plan.model.encoding).hooks
    if config.share_encoding and hooks <= {"embed"}:
        raise UsageError(f"share_encoding cannot apply: {plan.encoding} acts in no layer. Leave --share-encoding out.")
    if config.rotate and not hooks and plan.preprocessing.offsets is None and not plan.model.takes_images:
        raise UsageError(f"rotate cannot apply: {plan.encoding} never reads the positions. Leave --rotate out.")
    if config.rotary_defaults and "rotate" not in hooks:
        raise UsageError(f"rotary_defaults cannot apply: {plan.encoding} has no rotation. Leave --rotary-defaults out.")


def _among(options: Options, names: Iterable[str]) -> Options:
    return {name: options[name] for name in names if name in options}


def _fields_of(cls: Any, options: Options) -> Options:
    return _among(options, (field.name for field in dataclasses.fields(cls)))


def _require_suited(user: Options, dataset: Dataset) -> None:
    kind = dataset.train.kind
    for name in sorted(name for name, value in user.items() if value and name not in kind.options):
        owners = [other.name for other in INPUT_KINDS if name in other.options]
        if owners:
            reason = kind.refusals.get(name, "")
            raise UsageError(
                f"{name} applies to {' and '.join(owners)}, but {dataset.name} is {kind.name}{reason}. Leave it out."
            )
    kinds = PRESETS[user["preset"]].kinds
    if kind not in kinds:
        raise UsageError(
            f"The preset {user['preset']} is for {kinds[0].name}, but {dataset.name} is {kind.name}. Choose another."
        )
    if user.get("keep") == "best" and not len(dataset.validation):
        raise UsageError("keep=best chooses on the validation split, which is empty. Raise validation_fraction.")
    are_image_files = dataset.reading.source in DATASETS or dataset.reading.options.resolution is not None
    lacks_depth = are_image_files if user.get("depth_channel") else "depth_as" in user
    if lacks_depth and not dataset._has_depth_map:
        raise UsageError(
            f"{dataset.name} has no depth. Give it as an array called depth in an .npz file, or as a folder depth/ "
            "beside images/."
        )
    if user.get("depth_channel"):
        require_depth_channel(dataset.reading, dataset.train.inputs.shape[-1], dataset.name)


def _resolution(config: ExperimentConfig, dataset: Dataset) -> Size | None:
    """Return the size of the model's images. A pretrained model gets one of its patches for each target."""
    grid = _target_grid(dataset)
    if grid is None or config.pretrained is None or config.resolution is not None:
        wanted = wanted_resolution(config)
        return wanted and dataset.train.kind.image_size(dataset.train.inputs.shape[1:], wanted)
    patch = pretrained_info(config.pretrained).config.patch_size
    assert isinstance(patch, int)
    return grid[0] * patch, grid[1] * patch


def _target_grid(dataset: Dataset) -> Size | None:
    """Return the grid of square or cubic patches that have a target each, if the targets are such."""
    size = dataset.train.kind.image_size(dataset.train.inputs.shape[1:])
    if size is None or not dataset.make_task().per_token:
        return None
    targets = dataset.train.labels.shape[1]
    for side in common_divisors(size):
        if math.prod(patch_grid(size, side)) == targets:
            return patch_grid(size, side)
    raise UsageError(
        f"{dataset.task} needs a target for each square patch, but no patch size cuts the {size_spec(size, ' x ')} "
        f"{dataset.train.kind.name} of {dataset.name} into the {targets:,} that they have."
    )


def _preset_options(user: Options, dataset: Dataset, resolution: Size | None) -> Options:
    preset = PRESETS[user["preset"]]
    size = resolution or dataset.train.inputs.shape[1:-1]
    grid = _target_grid(dataset)
    size_is_free = resolution is None and "patch_size" not in user and grid is None
    options = dict(preset.options(PresetRequest(dataset, size, size_is_free, user)))
    chose_patch = "patch_size" not in user and resolution is not None and len(size) == 2
    if grid is not None:
        options["patch_size"] = max(1, size[0] // grid[0])
    elif chose_patch and options["patch_size"] == small_patch_size(*size):
        _require_sensible(size, options["patch_size"])
    options |= preset.by_architecture.get((options | user).get("architecture", "vit"), {})
    if user.keys() & {"attention_radius", "attention_neighbours"}:
        options["pool"] = "mean"
    if (options | user).get("pool") != "class":
        options.pop("mean_beside_class", None)
    for name in LossOptions._fields:
        if name not in dataset.make_task().loss_options:
            options.pop(name, None)
    return options


def _require_sensible(size: Size, patch_size: int) -> None:
    tokens = size[0] * size[1] // patch_size**2
    near = suitable_size(*size)
    if near != size and not 4 <= tokens <= 256:
        raise UsageError(
            f"The best patch that divides {size[0]} x {size[1]} pixels is {patch_size}, which gives {tokens:,} tokens. "
            f"Choose a resolution such as {near[0]}x{near[1]}, or name the patch size."
        )


def _new_model(options: Options, resolved: Encoding, dataset: Dataset) -> tuple[ModelConfig, Preprocessing]:
    fields: Options = _fields_of(ModelConfig, options) | {"encoding": resolved}
    model = ModelConfig(**fields)
    preprocessing = Preprocessing(mean=dataset.mean, std=dataset.std, depth_map=dataset._has_depth_map)
    if "img_size" in fields and model.image_shape != dataset.train.inputs.shape[1:-1]:
        preprocessing = dataclasses.replace(preprocessing, resolution=model.image_shape)
    return model, preprocessing


def _task_fields(task: Task) -> dict[str, Any] | None:
    """Return what `Plan` must keep of a task, beyond its names and its label smoothing."""
    fields = {}
    for field in dataclasses.fields(task):
        value = getattr(task, field.name)
        if field.name not in ("names", "label_smoothing") and value != field.default:
            fields[field.name] = value
    return fields or None


def require_whole_positions(used: Encoding, name: str, *splits: Split) -> None:
    """Refuse fractional positions for an encoding that needs whole numbers. The compiled model would give NaN."""
    if not used.integer_positions:
        return
    for positions in (split.positions for split in splits if split.positions is not None):
        for start in range(0, len(positions), _EXAMPLES_AT_ONCE):
            values = positions[start : start + _EXAMPLES_AT_ONCE]
            fractional = values[values % 1 != 0]
            if fractional.size:
                raise UsageError(
                    f"{used} looks whole-number positions up in a table, but those of {name} are real numbers, such "
                    f"as {fractional[0]:g} in the model's units. Round them, or train with an --encoding that takes "
                    "any, such as cayley, sinusoidal or alibi."
                )


def _with_geometry(plan: Plan, dataset: Dataset) -> Plan:
    """Return the plan, in which features that are made of coordinates rotate with those, or are invariant too."""
    units = dataset.reading.options.position_unit or ()
    if plan.augmentation.rotate and len(set(units)) > 1:
        raise UsageError(
            f"rotate would distort the examples of {dataset.name}, whose coordinates have the units {list(units)}. "
            "Give one --position-unit for all, or add --no-rotate."
        )
    if not isinstance(dataset.reading, TokenSchema) or not dataset.reading.offsets_as_features:
        return plan
    parts = parts_of(encoding(plan.model.encoding))
    count = len(dataset.std)
    scale = math.sqrt(statistics.fmean(deviation**2 for deviation in dataset.std))  # one for all axes
    if parts and all(isinstance(part, Distance) for part in parts):
        typical = scale * math.sqrt(count)
        preprocessing = Preprocessing(mean=(typical,) * count, std=(scale,) * count, offsets="lengths")
    elif plan.augmentation.rotate:
        preprocessing = Preprocessing(mean=(0.0,) * count, std=(scale,) * count, offsets="vectors")
    else:
        return plan
    return dataclasses.replace(plan, preprocessing=preprocessing)


def _fine_tuning_options(given: Options, dataset: Dataset) -> Options:
    """Return the default options for fine-tuning, which take the place of a preset's."""
    if given.get("architecture", "vit") != "vit" or given["preset"] != "default":
        raise UsageError("A pretrained model is a vit, and has its own defaults. Leave architecture and preset out.")
    whole = given.get("tune", "all") == "all"
    return {
        "architecture": "vit",
        "encoding": "learned",
        "epochs": 3,
        "batch_size": 8 if dataset.make_task().per_pixel else 32,
        "optimizer": "adamw",
        "learning_rate": 3e-5 if whole else 2e-3,
        "added_rate_factor": 60.0 if whole else 1.0,
        "schedule": "cosine",
        "warmup": 0.1,
        "weight_decay": 0.01,
        "clip_norm": 1.0,
    }


def _pretrained_model(
    options: Options, added: Encoding, size: Size, dataset: Dataset
) -> tuple[ModelConfig, Preprocessing]:
    """A depth channel is normalised by the data's own mean and deviation, and the others by the checkpoint's."""
    info = pretrained_info(options["pretrained"])
    if dataset.reading.revision == 1 and dataset.reading.source is not None:
        info = with_guessed_normalisation(info)
    require_trainable(info)
    inputs = dataset.train.inputs
    depth = bool(options.get("depth_channel") or options.get("depth_as"))
    wanted = info.config.in_channels
    is_grey = inputs.shape[-1] == 1 + dataset._has_depth_map and not options.get("depth_channel")
    if inputs.shape[-1] != wanted + depth and not is_grey:
        raise UsageError(
            f"This pretrained model takes {wanted} channels or grey images, and with --depth-channel {wanted + 1} "
            f"channels, but {dataset.name} has {inputs.shape[-1]}."
        )
    schema = complete_schema(dataset, depth_channel=bool(options.get("depth_channel")))
    assert isinstance(schema, ImageSchema)
    white = schema.white
    if white is None:
        raise UsageError(f"A pretrained model needs pixels from 0 to 1 or from 0 to 255. Scale {dataset.name} so.")
    patch = info.config.patch_size
    nearest = nearest_multiple(size, patch)
    if nearest != size:
        raise UsageError(
            f"This model's patch of {patch} pixels must divide the resolution, as it does {size_spec(nearest)}."
        )
    changes = _among(options, PRETRAINED_OPTIONS)
    model = adapted_config(info, added, changes | {"img_size": size})
    if options.get("tune") == "head" and (model.encoding != info.config.encoding or options.get("fade_table")):
        raise UsageError(
            "An added encoding starts switched off, and only the head would be trained. Use --tune encoding."
        )
    if options.get("tune") == "head" and model.depth_as in ("channel", "both"):
        raise UsageError(
            "Depth starts switched off, and only the head would be trained. Use --tune encoding, or --depth-as none."
        )
    black = 0.0
    if schema.bit_depth == 16 and schema.span is not None:
        black = schema.span[0]
    mean = tuple(black + value * (white - black) / 255 for value in info.mean)
    std = tuple(value * (white - black) / 255 for value in info.std)
    if depth:
        mean += dataset.mean[-1:]
        std += dataset.std[-1:]
    crop = info.crop
    if schema.crop is not None or model.per_token or model.per_pixel:  # images were cut when read, or must stay whole
        crop = None
    resolution = None if size == inputs.shape[1:3] and crop is None else size
    preprocessing = Preprocessing(
        mean=mean, std=std, resolution=resolution, kernel=info.kernel, crop=crop, depth_map=dataset._has_depth_map
    )
    return dataclasses.replace(model, fades_table=bool(options.get("fade_table"))), preprocessing
