"""What permuting tokens against fixed positions does to attention scores. It needs no training."""

import dataclasses
import functools
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import rpe_jax
from rpe_jax._errors import UsageError
from rpe_jax._files import write_atomically, write_json
from rpe_jax._plots import as_png
from rpe_jax.cli.entry import run_command
from rpe_jax.cli.output import print_json, print_table
from rpe_jax.diagnostics.suite import writable_folder

WIDTH = 32
# One ladder of frequencies for all, so that only the way of binding differs.
BINDINGS = {
    "no encoding": "none",
    "additive": "sinusoidal(base=100)",
    "multiplicative": "multiplicative(base=100)",
    "rotational": "rotational(base=100)",
    "rotary attention": "rope(base=100)",
}
CONCLUSION = (
    "Without positions attention is permutation-equivariant: its scores and outputs move with the tokens. "
    "Only the pooled output is invariant."
)


class Case(NamedTuple):
    """Words, of which equal ones get equal vectors, and the word that each position takes afterwards."""

    title: str
    words: tuple[str, ...]
    order: tuple[int, ...]


CASES = {
    "distinct": Case("Eight different tokens", tuple("ABCDEFGH"), (5, 2, 7, 0, 6, 1, 4, 3)),
    "identical": Case("Eight identical tokens", tuple("AAAAAAAA"), (5, 2, 7, 0, 6, 1, 4, 3)),
    "sentence": Case(
        '"the dog chased the cat" against "the cat chased the dog"',
        ("the", "dog", "chased", "the", "cat"),
        (0, 4, 2, 3, 1),
    ),
}


class Scores(NamedTuple):
    """`[draws, queries, keys]` for the tokens, for the permuted tokens, and with the finished matrix permuted."""

    before: np.ndarray
    after: np.ndarray
    control: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """Permute tokens against fixed positions, and compare one attention head's scores under five kinds of binding."""

    out: str = "runs/permutation"
    """The folder for the plots and permutation.json."""
    draws: int = 200
    """Random draws of the tokens and the projections. The results are their mean; the heat maps show the first."""
    seed: int = 0
    """Fixes the draws."""
    json: bool = False
    """Print permutation.json instead of tables."""


@functools.partial(jax.jit, static_argnums=0)
def attend(spec: str, tokens: jax.Array, projections: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One head's scores, q k / sqrt(d), and its mean output. Tokens are `[..., draws, tokens, WIDTH]`."""
    encoding, dims, key = rpe_jax.encoding(spec), rpe_jax.Dims(1, WIDTH, coords=1), jax.random.key(0)
    positions, params = jnp.arange(tokens.shape[-2]), encoding.init_attention(key, dims)
    bound = encoding.embed(encoding.init_embedding(key, dims), tokens, positions)
    q, k, v = jnp.einsum("...ntw,pnwd->p...ntd", bound, projections, precision="highest")
    q, k = (encoding.rotate(params, x[..., None, :], positions)[..., 0, :] for x in (q, k))
    scores = jnp.matmul(q, k.mT, precision="highest") / WIDTH**0.5
    return scores, jnp.matmul(jax.nn.softmax(scores), v, precision="highest").mean(axis=-2)


def measure(case: Case, spec: str, draws: int, seed: int) -> tuple[Scores, dict[str, float]]:
    """The score matrices, and three relative distances, each a mean over the draws."""
    rng, order = np.random.RandomState(seed), np.array(case.order)
    vocabulary, words = np.unique(case.words, return_inverse=True)
    tokens = rng.standard_normal((draws, len(vocabulary), WIDTH))[:, words]
    projections = rng.standard_normal((3, draws, WIDTH, WIDTH)) / WIDTH**0.5
    (before, after), pooled = map(np.asarray, attend(spec, np.stack([tokens, tokens[:, order]]), projections))
    scores = Scores(before, after, before[:, order][:, :, order])

    def distance(a: np.ndarray, b: np.ndarray) -> float:
        gap, size = (np.linalg.norm(x.reshape(draws, -1), axis=1) for x in (a - b, b))
        return float((gap / size).mean())

    return scores, {
        "score_change": distance(scores.after, scores.before),
        "sensitivity": distance(scores.after, scores.control),
        "pooled_change": distance(pooled[1], pooled[0]),
    }


def heat_maps(case: Case, results: dict[str, tuple[Scores, dict[str, float]]]) -> Figure:
    """A column for each binding, with one colour scale."""
    figure = Figure(figsize=(10.5, 8.2), layout="constrained")
    figure.suptitle(f"{case.title}: attention scores, queries down and keys across")
    panels = figure.subplots(4, len(results))
    moved = [case.words[index] for index in case.order]
    rows = ("before", "tokens permuted", "control:\nmatrix permuted", "tokens permuted\nminus control")
    for column, (name, (scores, measures)) in zip(panels.T, results.items(), strict=True):
        matrices = [*(each[0] for each in scores), scores.after[0] - scores.control[0]]
        most = np.abs(matrices).max()
        for axes, matrix, words in zip(column, matrices, (case.words, moved, moved, moved), strict=True):
            axes.imshow(matrix, cmap="RdBu_r", vmin=-most, vmax=most)
            axes.set_xticks(range(len(words)), words, fontsize=7)
            axes.set_yticks(range(len(words)), words, fontsize=7)
            axes.tick_params(length=0)
        column[0].set_title(f"{name}\nsensitivity {measures['sensitivity']:.2f}", fontsize=10)
        figure.colorbar(column[0].images[0], ax=column[-1], location="bottom", aspect=14).ax.tick_params(labelsize=7)
    for axes, name in zip(panels[:, 0], rows, strict=True):
        axes.set_ylabel(name)
    return figure


def sensitivity_bars(measures: dict[str, dict[str, dict[str, float]]]) -> Figure:
    """The sensitivity and the pooled output's change, for every case and binding."""
    figure = Figure(figsize=(9.5, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    titles = {"sensitivity": "Sensitivity: scores against the control", "pooled_change": "Change of the pooled output"}
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        for index, (case, rows) in enumerate(measures.items()):
            values = [row[key] for row in rows.values()]
            bars = axes.barh(np.arange(len(rows)) + 0.28 * (index - 1), values, 0.26, label=case)
            axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=2)
        axes.set(title=title, xlabel="relative distance", xmargin=0.12)
    panels[0].set_yticks(range(len(BINDINGS)), list(BINDINGS))
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), title="tokens", loc="outside right center")
    return figure


def run(arguments: Arguments) -> int:
    if arguments.draws < 1 or not 0 <= arguments.seed < 2**32:
        raise UsageError("draws must be at least 1, and seed between 0 and 2**32 - 1.")
    folder, measures = writable_folder(arguments.out), {}
    for name, case in CASES.items():
        results = {binding: measure(case, spec, arguments.draws, arguments.seed) for binding, spec in BINDINGS.items()}
        measures[name] = {binding: numbers for binding, (_, numbers) in results.items()}
        write_atomically(folder / f"permutation-{name}.png", as_png(heat_maps(case, results)))
    write_atomically(folder / "permutation-sensitivity.png", as_png(sensitivity_bars(measures)))
    result: dict[str, Any] = {
        "draws": arguments.draws,
        "seed": arguments.seed,
        "encodings": BINDINGS,
        "cases": measures,
    }
    write_json(folder / "permutation.json", result)
    if arguments.json:
        print_json(result)
        return 0
    for name, rows in measures.items():
        print_table(
            CASES[name].title,
            ("Binding", "Change of the scores", "Sensitivity (against the control)", "Change of the pooled output"),
            [(binding, *(f"{value:.3f}" for value in row.values())) for binding, row in rows.items()],
        )
    print(f"{CONCLUSION}\nThe plots are in {folder}.")
    return 0


if __name__ == "__main__":
    sys.exit(run_command("python -m experiments.permutation", Arguments, run))
