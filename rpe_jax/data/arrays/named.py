"""Named arrays, from Python or from a file: what their keys mean, and the examples that they hold."""

import collections
import dataclasses
import logging
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax._names import key_of
from rpe_jax._text import format_list
from rpe_jax.data.arrays.images import ImageArrays, infer_images, patch_labels, read_depth, read_images, read_masks
from rpe_jax.data.arrays.tokens import infer_tokens, read_tokens, token_labels
from rpe_jax.data.images.legend import Legend, Masks, mask_labels, with_legend
from rpe_jax.data.images.matching import with_depth
from rpe_jax.data.lazy import LazyRows
from rpe_jax.data.options import SPLIT_OPTIONS, TOKEN_OPTIONS, DataOptions, require_effect, task_of
from rpe_jax.data.readers.reader import ROLES, Collection, parsed_once, role_of
from rpe_jax.data.schema import ImageSchema, Request, Schema, TokenSchema, require_schema
from rpe_jax.data.subjects import choose_subjects, names_an_id
from rpe_jax.tasks import RawLabels, as_texts

logger = logging.getLogger("rpe_jax")
_SPELLINGS = {
    "inputs": "x images image imgs inputs features values data arr0",
    "labels": "y labels label targets target arr1",
    "positions": "positions position pos points coords coordinates xyz times time timestamps t",
    "mask": "mask masks attentionmask",
    "lengths": "lengths length lens seqlen seqlens seqlengths",
    "split": "split splits",
    "class_names": "classnames classes labelnames targetnames",
}
_KINDS = {word: kind for kind, words in _SPELLINGS.items() for word in words.split()}
_DEPTH = ("depth", "depths", "depth_map", "depth_maps", "depthmap", "depthmaps")
_PADDING = re.compile(r"(^|_)(pad|padding|mask|len|length)s?(_|$)")
_KEYS = "Use x_train, y_train, x_test and y_test; or train_images, train_labels and so on; or just x and y."
_OPTIONS = ("task", "group_column", "spellings", *SPLIT_OPTIONS)


class Meaning(NamedTuple):
    """What an array holds, and for which split, if only for one. An unknown kind is the rest of the array's key."""

    kind: str
    role: int | None


def meaning_of(key: str) -> Meaning:
    """Return what a key such as x_train or val_labels stands for."""
    words = re.split(r"[\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower())
    roles = [role for role in map(role_of, words) if role is not None]
    if len(roles) > 1:
        return Meaning(key, None)
    rest = [word for word in words if role_of(word) is None]
    return Meaning(_KINDS.get("".join(rest), "_".join(rest)), roles[0] if roles else None)


def is_wanted(key: str, schema: Schema) -> bool:
    """Tell whether an array has a known kind, or may name the examples' subjects."""
    kind = meaning_of(key).kind
    if kind in _SPELLINGS or (kind in _DEPTH and schema.revision > 1):
        return True
    if schema.options.group_column is None:
        return names_an_id(kind) and kind not in ("id", "ids") and schema.revision > 1
    return key_of(kind) == key_of(meaning_of(schema.options.group_column).kind)


class NamedArrays:
    """Images, or tokens if there are positions. They come in parts: one for each split, or a single one."""

    def __init__(self, arrays: dict[str, Any], where: str) -> None:
        self.name = where
        self.listing = format_list(arrays, 20)
        by_role: dict[int | None, dict[str, Any]] = {role: {} for role in (None, *range(len(ROLES)))}
        self.others: dict[str, dict[int | None, Any]] = collections.defaultdict(dict)  # by kind, then by split
        for key, array in arrays.items():
            kind, role = meaning_of(key)
            if kind not in _SPELLINGS:
                self.others[kind][role] = array
            elif kind in by_role[role]:
                raise UsageError(f"{where} has two arrays of {kind}, among {self.listing}. Keep one.")
            else:
                by_role[role][kind] = array
        names = by_role[None].pop("class_names", None)
        self.class_names = None if names is None else tuple(as_texts(np.asarray(names)))
        self.roles = [role for role, part in by_role.items() if part]
        if not self.roles or (None in self.roles and len(self.roles) > 1):
            raise UsageError(f"{where} has the arrays {self.listing}. {_KEYS}")
        self.parts = {self._place(role): by_role[role] for role in self.roles}
        for place, part in self.parts.items():
            if not part.keys() & {"inputs", "positions"}:
                raise self._lacks("inputs", place)

    def _place(self, role: int | None) -> str:
        if role is None:
            return self.name
        return f"the {ROLES[role]} split of {self.name}"

    def _lacks(self, kind: str, place: str, advice: str = _KEYS) -> UsageError:
        return UsageError(f"There are no {kind} in {place}, whose arrays are {self.listing}. {advice}")

    def _find_labels(self, options: DataOptions, *, required: bool) -> None:
        """For segmentation, an array of masks is the labels."""
        for place, part in self.parts.items():
            has_masks = "mask" in part and "positions" not in part
            if has_masks and task_of(options).per_pixel:
                part["labels"] = part.pop("mask")
            if required and "labels" not in part:
                advice = "To predict the masks, add --task segmentation." if has_masks else _KEYS
                raise self._lacks("labels", place, advice)

    def _take_inputs_as_points(self) -> None:
        for place, part in self.parts.items():
            if "positions" not in part:
                logger.info("The inputs of %s are read as the coordinates of points.", place)
                part["positions"] = part.pop("inputs")

    def _holds_tokens(self) -> bool:
        return any("positions" in part for part in self.parts.values())

    def _depth(self) -> dict[str, Any] | None:
        """Return each part's depth maps, if any has them. One number for each example is no map."""
        for kind in _DEPTH:
            arrays = self.others.get(kind, {})
            if any(np.ndim(array) > 1 for array in arrays.values()):
                for role in self.roles:
                    if arrays.get(role) is None:
                        raise self._lacks("depth maps", self._place(role), "Give every split its own.")
                return {self._place(role): arrays[role] for role in self.roles}
        return None

    def infer(self, request: Request) -> Schema:
        self._find_labels(request.options, required=True)
        request = self._with_subjects(request)
        options = request.options
        if all("positions" in part or _look_like_points(part["inputs"]) for part in self.parts.values()):
            self._take_inputs_as_points()
        if self._holds_tokens():
            require_effect(options, (*_OPTIONS, *TOKEN_OPTIONS), "arrays of tokens")
            return infer_tokens(self.parts, request)

        per_pixel = task_of(options).per_pixel
        usable = ("channel_axis", "volumes", "ignore_class") if per_pixel else ("channel_axis", "volumes")
        require_effect(options, (*_OPTIONS, *usable), "arrays of images")
        schema = dataclasses.replace(infer_images(self.parts, request), depth_map=self._depth() is not None)
        if schema.depth_map and schema.has_volumes:
            raise UsageError(f"{self.name} holds volumes, which have three coordinates already. Remove its depth.")
        if not per_pixel:
            return schema
        counts = [len(part["inputs"]) for part in self.parts.values()]
        return with_legend(schema, self._masks(counts, schema.shape[:-1], schema), self._class_list(), self.name)

    @parsed_once
    def _masks(self, counts: list[int], size: tuple[int, ...], schema: ImageSchema) -> Masks:
        parts = {place: part["labels"] for place, part in self.parts.items()}
        return read_masks(parts, counts, size, schema.shape[:-1])

    def _class_list(self) -> Legend | None:
        return None if self.class_names is None else dict(enumerate(self.class_names))

    def _with_depth(self, images: ImageArrays, schema: ImageSchema, *, labelled: bool) -> LazyRows:
        if not schema.depth_map:
            return images.images
        if not (labelled or schema.needs_depth):
            return with_depth(images.images, None, schema, self.name)
        parts = self._depth()
        if parts is None:
            raise UsageError(f"This run takes depth maps, but {self.name} has no array depth, among {self.listing}.")
        depth = read_depth(parts, images.counts, images.size, schema.shape[:-1])
        return with_depth(images.images, depth, schema, self.name)

    def _with_subjects(self, request: Request) -> Request:
        """Make the array that identifies subjects the groups, unless the user has chosen."""
        options = request.options
        if options.subject_column is not None and self._subjects(options.subject_column) is None:
            raise self._lacks(f"groups called {options.subject_column!r}", self.name)
        if options.group_column is not None:
            return request
        ids = {kind: self._subjects(kind) for kind in self.others if names_an_id(kind)}
        chosen = choose_subjects({kind: own for kind, own in ids.items() if own is not None}, options, self.name)
        return dataclasses.replace(request, options=dataclasses.replace(options, group_column=chosen))

    def _subjects(self, name: str | None) -> np.ndarray | None:
        """Return the texts of the array with this name, if each part has one."""
        for kind, arrays in self.others.items():
            is_named = name is not None and key_of(kind) == key_of(meaning_of(name).kind)
            if is_named and all(arrays.get(role) is not None for role in self.roles):
                return np.array([text for role in self.roles for text in as_texts(np.asarray(arrays[role]))])
        return None

    def _report_unused(self, schema: Schema) -> None:
        """Name the arrays that are not used. Refuse one that may mark splits or padding, which no other does."""
        group = key_of(meaning_of(schema.options.subject_column or "").kind)
        unused = [kind for kind in self.others if key_of(kind) != group]
        if isinstance(schema, ImageSchema) and schema.depth_map:
            unused = [kind for kind in unused if kind not in _DEPTH]
        first = next(iter(self.parts.values()))
        for kind in unused if schema.revision > 1 else ():
            if self.roles == [None] and "split" not in first and set(self.others[kind]) != {None}:
                raise UsageError(
                    f"{self.name} has the arrays {self.listing}, which seem to name splits. Give those as an array "
                    "called split, with train, val or test for each example, or remove them."
                )
            if self._holds_tokens() and first.keys().isdisjoint({"mask", "lengths"}) and _PADDING.search(kind):
                raise UsageError(
                    f"The array {kind} of {self.name} seems to mark padding. Call it lengths, or mask if it is True "
                    "at real tokens. Otherwise remove it."
                )
        if unused:
            logger.warning("These arrays of %s are not used: %s.", self.name, format_list(unused, 20))

    def read(self, schema: Schema, *, labelled: bool = True) -> Collection:
        self._find_labels(schema.options, required=labelled)
        if isinstance(schema, TokenSchema) and schema.offsets_as_features:
            self._take_inputs_as_points()
        labels = sizes = None
        if self._holds_tokens():
            inputs, counts = read_tokens(self.parts, require_schema(schema, TokenSchema, self.name))
        else:
            schema = require_schema(schema, ImageSchema, self.name)
            images = read_images(self.parts, schema)
            inputs = self._with_depth(images, schema, labelled=labelled)
            counts = images.counts
            sizes = [images.size] * len(inputs)
            if labelled and task_of(schema.options).per_pixel:
                labels = mask_labels(self._masks(counts, images.size, schema), schema, self._class_list(), self.name)
        self._report_unused(schema)
        roles = None
        if None not in self.roles:
            roles = np.repeat(np.array(self.roles), counts)
        if not labelled:
            return Collection(inputs, roles=roles, sizes=sizes)
        if "split" in self.parts.get(self.name, {}):
            named = [role_of(word) for word in as_texts(np.asarray(self.parts[self.name]["split"]))]
            if len(named) != len(inputs) or None in named:
                raise UsageError(f"The split of {self.name} must say train, validation or test for each example.")
            roles = np.array(named)
        groups = self._subjects(schema.options.subject_column)
        if groups is not None and (len(groups) != len(inputs) or not {"", "nan", "None"}.isdisjoint(groups)):
            raise UsageError(f"The groups of {self.name} must be one number or text for each example, with no gaps.")
        return Collection(inputs, labels or self._labels(schema, counts), roles, groups)

    def _labels(self, schema: Schema, counts: list[int]) -> RawLabels:
        names = self.class_names
        per_token = task_of(schema.options).per_token
        if per_token and not isinstance(schema, ImageSchema):
            return RawLabels({place: token_labels(part, place) for place, part in self.parts.items()}, names)
        parts = {place: np.asarray(part["labels"]) for place, part in self.parts.items()}
        for (place, labels), count in zip(parts.items(), counts, strict=True):
            if labels.shape[:1] != (count,):
                fault = f"{count:,} examples need a label each, but the labels of {place} have shape {labels.shape}."
                if "lengths" in self.parts[place]:
                    fault += " For a label for each token, add --task token-classification or token-regression."
                raise UsageError(fault)
        if per_token and isinstance(schema, ImageSchema):
            parts = patch_labels(parts, schema)
        return RawLabels(parts, names)


def _look_like_points(inputs: Any) -> bool:
    """No grey image is 3 pixels wide and far higher."""
    return inputs.ndim == 3 and inputs.shape[2] in (2, 3) and inputs.shape[1] > 4 * inputs.shape[2]


def name_arrays(**given: Any) -> dict[str, np.ndarray]:
    """Return those that are not None as arrays. Lists of examples with different lengths are joined."""
    arrays = {kind: value for kind, value in given.items() if value is not None}
    for kind, value in arrays.items():
        if np.ma.is_masked(value):
            raise UsageError(
                f"The {kind} are a masked array. Give plain ones, and for tokens a mask that is False at padding."
            )
    lengths = _lengths(arrays.get("positions"))
    if len(set(lengths)) > 1 and "mask" not in arrays:
        if "inputs" in arrays and _lengths(list(arrays["inputs"])) != lengths:
            raise UsageError("Each example needs as many rows of inputs as of positions.")
        label_counts = _lengths(arrays.get("labels"))
        if len(set(label_counts)) > 1 and label_counts != lengths:
            raise UsageError("The labels differ in length, so each example needs as many of them as of positions.")
        joined = ["inputs", "positions"]
        if label_counts == lengths:
            joined.append("labels")
        for kind in arrays.keys() & joined:
            arrays[kind] = _as_array(kind, arrays[kind], np.concatenate)
        arrays["lengths"] = _as_array("positions", lengths, np.concatenate)
    return {kind: _as_array(kind, value, np.asarray) for kind, value in arrays.items()}


def _lengths(examples: Any) -> list[tuple[int, ...]]:
    if not isinstance(examples, list | tuple):
        return []
    return [np.shape(example)[:1] for example in examples]


def _as_array(kind: str, value: Any, make: Callable[[Any], np.ndarray]) -> np.ndarray:
    try:
        return make(value)
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"The {kind} do not form one array. Images must have one size, and tokens one number of features and of "
            f"coordinates ({error})."
        ) from None
