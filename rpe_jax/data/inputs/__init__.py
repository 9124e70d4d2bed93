"""The table of input kinds."""

from rpe_jax.data.inputs.kind import Images, InputKind, Points, TokenIds, Volumes

IMAGES = Images()
VOLUMES = Volumes()
POINTS = Points()
TEXT = TokenIds()
INPUT_KINDS: tuple[InputKind, ...] = (IMAGES, VOLUMES, POINTS, TEXT)
