"""Inverse frequencies, from a base or from wavelengths, and the direction that each channel pair follows."""

import dataclasses
import statistics
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rpe_jax._errors import UsageError

Wavelengths = tuple[float, float]
SectionOrder = Literal["runs", "interleaved"]


def check_wavelengths(encoding: Any, *rivals: str) -> None:
    """Refuse wavelengths that are out of order, or given with an option that sets the same thing."""
    if encoding.wavelengths is None:
        return
    shortest, longest = encoding.wavelengths
    if not 0 < shortest <= longest:
        raise UsageError(f"wavelengths must be (shortest, longest), both above 0, got {encoding.wavelengths}.")
    refuse_rivals(encoding, "wavelengths", *rivals)


def refuse_rivals(encoding: Any, chosen: str, *rivals: str) -> None:
    """Refuse each option that was set beside the one that decides the frequencies."""
    for field in dataclasses.fields(encoding):
        if field.name in rivals and getattr(encoding, field.name) not in (field.default, None):
            raise UsageError(f"{field.name} and {chosen} both set the frequencies. Give one of them.")


def inverse_frequencies(
    count: int, coords: int, base: float | None, wavelengths: Wavelengths | None
) -> Float[np.ndarray, " count"]:
    """RoPE's base^(-t / count), in radians a unit. By default the base is 10,000 for one coordinate, or else 100."""
    if wavelengths is None:
        base = base or (10_000.0 if coords == 1 else 100.0)
        return base ** (-np.arange(count) / count)
    shortest, longest = wavelengths
    if count == 1 and shortest != longest:
        raise UsageError(
            f"wavelengths={wavelengths} needs two frequencies, but there is room for only one along each axis. "
            "Use more channels, as with a wider model or fewer heads, or give the same wavelength twice."
        )
    return 2 * np.pi / np.geomspace(shortest, longest, count)


class PairAxes(NamedTuple):
    """Each pair's inverse frequency and coordinate. One whose index is `num_frequencies` is left over, unrotated."""

    num_frequencies: int
    frequency_index: Int[np.ndarray, " pairs"]
    direction: Float[np.ndarray, "pairs coords"]

    def frequencies(self, inv_freq: Float[np.ndarray, "heads count"]) -> Float[np.ndarray, "heads pairs coords"]:
        """Give each pair its inverse frequency along its coordinate."""
        with_zero = np.pad(inv_freq, ((0, 0), (0, 1)))
        return with_zero[:, self.frequency_index, None] * self.direction


def equal_runs(pairs: int, coords: int) -> PairAxes:
    """Give each coordinate a run of pairs, with all the inverse frequencies, as axial RoPE does."""
    count = pairs // coords
    coordinate, index = np.divmod(np.arange(pairs), count)
    index[count * coords :] = count
    return PairAxes(count, index, np.eye(coords)[np.minimum(coordinate, coords - 1)])


def sectioned(sections: tuple[int, ...], order: SectionOrder, pairs: int, coords: int) -> PairAxes:
    """Split one sequence of inverse frequencies among the coordinates, as M-RoPE does."""
    if len(sections) != coords:
        raise UsageError(
            f"sections={sections} is for {len(sections)} coordinates, but the positions have {coords}. "
            "Dims(coords=...) sets their number."
        )
    if sum(sections) != pairs:
        raise UsageError(f"sections={sections} must add up to the {pairs} rotated pairs of a head.")
    if order == "runs":
        coordinate = np.repeat(np.arange(coords), sections)
    else:
        coordinate = np.zeros(pairs, int)
        for axis in range(1, coords):
            coordinate[axis : coords * sections[axis] : coords] = axis
    return PairAxes(pairs, np.arange(pairs), np.eye(coords)[coordinate])


def random_frames(key: PRNGKeyArray, count: int, coords: int) -> Float[Array, "count coords coords"]:
    """Uniformly random sets of orthonormal rows. In the plane they are (cos a, sin a) and (-sin a, cos a)."""
    if coords == 1:
        return jnp.ones((count, 1, 1))
    if coords == 2:
        angle = jax.random.uniform(key, (count,), maxval=2 * np.pi)
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        return jnp.stack([cos, sin, -sin, cos], axis=-1).reshape(count, 2, 2)
    # Gram-Schmidt by hand, since a QR factorisation would bring LAPACK into compiled code.
    rows: list[Array] = []
    for row in jax.random.normal(key, (coords, count, coords)):
        for earlier in rows:
            row -= earlier * (row * earlier).sum(axis=-1, keepdims=True)
        rows.append(row / jnp.linalg.norm(row, axis=-1, keepdims=True))
    return jnp.stack(rows, axis=1)


def golden_directions(count: int, coords: int) -> Float[np.ndarray, "count coords"]:
    """Unit vectors of which every run is spread evenly, from the golden ratio and its higher analogues."""
    if coords == 1:
        return np.ones((count, 1))
    if coords == 2:
        angles = np.arange(count) * np.pi * (5**0.5 - 1) / 2
        return np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    ratio = 2.0
    for _ in range(40):  # converges to the positive root of g^(coords + 1) = g + 1
        ratio = (1 + ratio) ** (1 / (coords + 1))
    uniform = np.outer(np.arange(1, count + 1), ratio ** -np.arange(1.0, coords + 1)) % 1
    normal = np.vectorize(statistics.NormalDist().inv_cdf)(uniform)
    return normal / np.linalg.norm(normal, axis=-1, keepdims=True)
