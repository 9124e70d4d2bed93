"""A config.json that is read key by key, so that an unread key can be refused, and the layer that it gives."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from rpe_jax._errors import UsageError
from rpe_jax._fields import checked_value
from rpe_jax.encodings.interface import Dims, Encoding, NoEncoding

_POSITIONAL_KEY = re.compile(r"(^|_)([mn]?rope|rotary|alibi|per_layer_config)(_|$)")
_WITHOUT_ATTENTION = ("linear_attention", "mamba", "recurrent", "conv", "mlp", "moe")


class Settings:
    """Values that are checked as they are read. A null is the same as a missing key."""

    def __init__(self, values: Mapping[str, Any], where: str) -> None:
        self.where = where
        self._values = {key: value for key, value in values.items() if value is not None}
        self._read: set[str] = set()

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """Return a value of the given type, or the default. A single number must not be negative."""
        self._read.add(key)
        if key not in self._values:
            return default
        value = checked_value(key, self._values[key], kind)
        if kind is dict and not isinstance(value, Mapping):
            raise UsageError(f"{key} in {self.where} must be a dictionary, got {value!r}.")
        if isinstance(value, int | float) and value < 0:
            raise UsageError(f"{key} in {self.where} must not be negative, got {value}.")
        return value

    def require(self, key: str, kind: Any, default: Any = None) -> Any:
        """Return a value that must be there, unless it has a default, and must not be 0 or empty."""
        value = self.get(key, kind, default)
        if value is None:
            raise UsageError(f"{key} is missing from {self.where}. Add the value that the model was trained with.")
        if not value:
            raise UsageError(f"{key} in {self.where} cannot be {value!r}.")
        return value

    def for_layer(self, key: str, kind: Any, layer: int) -> Any:
        """Return a layer's entry in a list, or None if there is no list or an empty one."""
        entries = self.get(key, tuple[kind, ...])
        if not entries:
            return None
        if layer >= len(entries):
            raise UsageError(f"{key} in {self.where} has {len(entries)} entries, so it has none for layer {layer}.")
        return entries[layer]

    def skip(self, *keys: str) -> None:
        """Count keys as read, because they are known to have no effect."""
        self._read.update(keys)

    def unread(self) -> dict[str, Any]:
        """Return what has been neither read nor skipped."""
        return {key: value for key, value in self._values.items() if key not in self._read}


@dataclasses.dataclass
class Layer:
    """What has been read so far. Each of a family's rules corrects it.

    Attributes:
        index: the layer's number, from 0.
        length: the caller's `length`.
        type: its entry in `layer_types`.
        rope: its rotary settings in Transformers' newer spelling, or None if it rotates nothing.
        options: options of our `rope`, which win over those that follow from the settings.
        bias: the encoding of a layer that rotates nothing.
    """

    index: int = dataclasses.field(compare=False)
    length: int | None
    type: str | None = dataclasses.field(compare=False)
    dims: Dims
    rope: dict[str, Any] | None
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    bias: Encoding = dataclasses.field(default_factory=NoEncoding)

    @property
    def sliding(self) -> bool:
        return self.type == "sliding_attention"

    @property
    def has_attention(self) -> bool:
        return self.type not in _WITHOUT_ATTENTION

    @property
    def settings(self) -> Settings:
        return Settings(self.rope or {}, "the rotary settings")

    @property
    def kind(self) -> str:
        """The value of `rope_type`."""
        return self.settings.get("rope_type", str, self.settings.get("type", str, "default"))

    def take(self, key: str, kind: Any, default: Any = None) -> Any:
        """Remove and return a rotary setting that only some families have."""
        value = self.settings.get(key, kind, default)
        if self.rope is not None:
            self.rope.pop(key, None)
        return value

    def resize(self, **sizes: Any) -> None:
        """Change some of `dims`."""
        self.dims = dataclasses.replace(self.dims, **sizes)

    def scale_logits(self, scale: float) -> None:
        """Record the factor on q . k, unless it is the usual one."""
        if scale != self.dims.head_dim**-0.5:
            self.options["attention_scale"] = scale


Rule = Callable[[Layer, Settings], None]


def rotary_settings(config: Settings, inner: Mapping[str, Any]) -> dict[str, Any]:
    """Return these rotary settings, completed by those that the older spelling keeps beside them."""
    outer = {key: config.get(key, float) for key in ("rope_theta", "partial_rotary_factor")}
    return {key: value for key, value in [*outer.items(), *inner.items()] if value is not None}


def refuse_unread_keys(config: Settings) -> None:
    """Refuse what may change the encoding in a model's own code. A switch that is off does not."""
    for key, value in config.unread().items():
        if _POSITIONAL_KEY.search(str(key)) and value is not False and value != {}:
            raise UsageError(
                f"Unknown key {key} in {config.where}. It may change the logits in the model's own code. If you know "
                "that it does not, remove it from the config."
            )
