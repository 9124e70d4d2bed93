"""`rpe-jax check`: test an encoding against the laws of the interface."""

import dataclasses

import tyro

from rpe_jax.cli.output import print_json
from rpe_jax.encodings import encoding
from rpe_jax.testing import check_encoding, fitting_dims

_SIZES = ("num_heads", "head_dim", "coords", "kv_heads", "width", "grid")


@dataclasses.dataclass(frozen=True)
class CheckArguments:
    """Check an encoding with random parameters. Exits with 0 if it passes, and 1 if a check fails.

    Example: rpe-jax check my_module:MyEncoding --coords 3
    """

    spec: tyro.conf.Positional[str]
    """The encoding, such as cayley, sinusoidal+alibi or my_module:MyEncoding."""
    num_heads: int | None = None
    """Query heads. By default 4."""
    head_dim: int | None = None
    """Channels in a head. By default 16."""
    coords: int | None = None
    """Coordinates in a position. By default 2, or 1 or 3 if the encoding refuses 2."""
    kv_heads: int | None = None
    """Key heads, for grouped-query attention. By default as many as query heads."""
    width: int | None = None
    """Channels in a token. By default those of all heads."""
    grid: tuple[int, ...] | None = None
    """The grid's shape, such as 14 14. By default a small one."""
    seed: int = 0
    """Chooses the parameters and the inputs."""
    skip: tuple[str, ...] = ()
    """Names of checks to leave out."""
    json: bool = False
    """Print the report as JSON."""


def run_check(arguments: CheckArguments) -> int:
    subject = encoding(arguments.spec)
    sizes = {name: value for name in _SIZES if (value := getattr(arguments, name)) is not None}
    dims = fitting_dims(subject, **sizes) if sizes else None
    report = check_encoding(subject, dims, seed=arguments.seed, skip=arguments.skip)
    if arguments.json:
        print_json(report.to_dict())
    else:
        print(report)
    return 0 if report.passed else 1
