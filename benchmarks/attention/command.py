"""The command: its options, the measurement and the table."""

import dataclasses
import functools
import itertools
import logging
import math
import os
import statistics
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from benchmarks.attention import suites
from benchmarks.attention.cases import Case, Contestant, our_contestant
from benchmarks.attention.plot import draw_attention
from benchmarks.machine import describe_machine, machine_line
from benchmarks.peers import require_installed
from rpe_jax import encoding
from rpe_jax._cores import usable_cores
from rpe_jax._errors import UsageError, require_at_least
from rpe_jax._fields import require_positive
from rpe_jax._files import write_atomically
from rpe_jax.cli.output import print_json, print_table
from rpe_jax.engine import time_interleaved
from rpe_jax.engine.devices import make_mesh
from rpe_jax.functional.attention import Implementation

logger = logging.getLogger("rpe_jax")

_SHORTEST_MEASUREMENT_MS = 20
_PAUSE_SECONDS = 0.02
_LENGTHS = {"pairs": (17, 65, 197, 512, 1000, 2048, 4096), "radius": (16384, 32768, 131072), "cache": (8192,)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """Time attention's value and gradient beside PyTorch's, in turns. For one core, start it with taskset -c 0."""

    suite: Literal["pairs", "radius", "cloud", "cache", "ring"] = "pairs"
    """All pairs of tokens; neighbours in a cube, or in a real cloud; a KV cache; or four devices in a ring."""
    encodings: tuple[str, ...] = ("cayley",)
    """Encoding specs. PyTorch gets plain RoPE for any rotation, and ALiBi as an array for any bias."""
    tokens: tuple[int, ...] | None = None
    """The lengths. Each suite has its own by default."""
    cloud: Path | None = None
    """For the cloud suite: an .npz file of points."""
    cloud_key: str = "train_points"
    """The array in it, [points, coords]."""
    heads: int = 3
    """Attention heads."""
    head_dims: tuple[int, ...] = (64,)
    """The widths of a head."""
    masks: tuple[Literal["none", "causal"], ...] = ("none", "causal")
    """Which keys a query sees."""
    modes: tuple[Literal["gradient", "inference"], ...] = ("gradient",)
    """The value with its gradients, or alone."""
    coords: int = 1
    """The coordinates of a position. With several, the tokens lie at random in a cube."""
    batch_tokens: int = 2048
    """A batch has as many examples as fit in this many tokens, and at least one."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """Of the queries, keys and values."""
    implementation: Implementation | None = None
    """By default attend's own choice."""
    rounds: int = 7
    """Timed rounds, after one of warm-up. With 0, only the memory is reported."""
    peers: bool = True
    """Also run PyTorch. Needs the extra."""
    plot: Path | None = None
    """Where to write a PNG of time and memory against tokens."""
    json: bool = False
    """Print a list with an object for each case."""

    def __post_init__(self) -> None:
        require_positive(self, "heads", "batch_tokens", "coords")
        if (self.suite == "cloud") != (self.cloud is not None):
            raise UsageError("--suite cloud and --cloud FILE go together.")
        if not (self.encodings and self.lengths and self.head_dims and self.masks and self.modes):
            raise UsageError(
                "Give at least one value each for --encodings, --tokens, --head-dims, --masks and --modes."
            )
        require_at_least(1, tokens=min(self.lengths), head_dims=min(self.head_dims))
        require_at_least(int(self.plot is not None), rounds=self.rounds)
        for spec in self.encodings:
            encoding(spec)

    @property
    def lengths(self) -> tuple[int, ...]:
        return _LENGTHS.get(self.suite, (16384,)) if self.tokens is None else self.tokens

    def cases(self) -> list[Case]:
        choices = itertools.product(self.encodings, self.modes, self.head_dims, self.masks, self.lengths)
        cases = []
        for spec, mode, head_dim, mask, tokens in choices:
            batch = max(self.batch_tokens // tokens, 1)
            case = Case(spec, self.heads, head_dim, mask == "causal", tokens, batch, self.dtype)
            cases.append(case._replace(coords=self.coords, gradient=mode == "gradient"))
        return cases


def measure(case: Case, arguments: Arguments) -> dict[str, Any]:
    """Return a case's row. Its speed-up is the median, over the rounds, of PyTorch's time over ours."""
    contestants = {"rpe_jax": our_contestant(case, arguments.implementation)}
    if arguments.peers:
        contestants["torch"] = peer_contestant(case)
    row = case._asdict()
    for name, contestant in contestants.items():
        row[f"{name}_working_bytes"] = contestant.working_bytes
    if arguments.rounds == 0:
        return row
    times = time_contestants(case, list(contestants.values()), arguments.rounds)
    for name, own in zip(contestants, times, strict=True):
        row[f"{name}_ms"] = round(statistics.median(own), 3)
    row["gflops"] = round(case.flops / row["rpe_jax_ms"] / 1e6, 1)
    if arguments.peers:
        row["speed_up"] = round(float(np.median(np.divide(times[1], times[0]))), 3)
    return row


def time_contestants(case: Case, contestants: list[Contestant], rounds: int) -> list[list[float]]:
    """Return each one's milliseconds in each round. A short call is repeated, so that the clock can measure it."""
    calls = [functools.partial(_call_and_wait, contestant) for contestant in contestants]
    repeats = 1
    if case.tokens < 1000 or jax.default_backend() != "cpu":
        repeats = math.ceil(_SHORTEST_MEASUREMENT_MS / time_interleaved(calls[:1], rounds=1)[0][0])
    return time_interleaved(calls, rounds=rounds, repeats=repeats, pause=_PAUSE_SECONDS)


def _call_and_wait(contestant: Contestant) -> None:
    """PyTorch's calls wait for their results, so ours must not overlap either."""
    jax.block_until_ready(contestant.call())


def peer_contestant(case: Case) -> Contestant:
    import torch  # pyright: ignore[reportMissingImports]

    from benchmarks.peers.torch_attention import torch_contestant

    torch.set_num_threads(usable_cores())
    if jax.default_backend() == "cpu":
        return torch_contestant(case, "cpu")
    if not torch.cuda.is_available():
        raise UsageError("On an accelerator, the peer needs a CUDA build of PyTorch. Install one, or add --no-peers.")
    torch.set_float32_matmul_precision("high")  # as JAX does by default
    return torch_contestant(case, "cuda")


def show(rows: list[dict[str, Any]]) -> None:
    """Print the rows of `measure` as a table."""
    cells = [
        (
            row["encoding"] + (", causal" if row["causal"] else "") + ("" if row["gradient"] else ", inference"),
            f"{row['batch']} x {row['tokens']} x {row['heads']} x {row['head_dim']}",
            _cell(row.get("rpe_jax_ms")),
            _cell(row.get("gflops")),
            _cell(row.get("torch_ms")),
            _cell(row.get("speed_up")),
            _cell(row.get("rpe_jax_working_bytes"), 1e6),
            _cell(row.get("torch_working_bytes"), 1e6),
        )
        for row in rows
    ]
    headers = ("Encoding", "Shape", "ms", "GFLOP/s", "PyTorch ms", "Speed-up", "MB", "PyTorch MB")
    print_table(f"Attention in {rows[0]['dtype']}: median time, and working memory", headers, cells)
    print(machine_line(rows[0]))


def run_suite(arguments: Arguments) -> int:
    """Run any suite but that of all pairs."""
    rounds = arguments.rounds
    if arguments.peers and arguments.suite in ("cloud", "cache"):
        require_installed("torch", "rotary_embedding_torch")
    if arguments.cloud is not None:
        rows = list(suites.cloud_suite(arguments.cloud, arguments.cloud_key, rounds, arguments.peers))
    elif arguments.suite == "radius":
        rows = list(suites.radius_suite(arguments.lengths, rounds))
    elif arguments.suite == "cache":
        rows = [row for tokens in arguments.lengths for row in suites.cache_suite(tokens, rounds, arguments.peers)]
    else:
        rows = [row for tokens in arguments.lengths for row in suites.ring_suite(tokens, rounds)]
    machine = describe_machine(make_mesh(1))
    if arguments.json:
        print_json([row._asdict() | machine for row in rows])
        return 0
    cells = [(row.case, _cell(row.ms), _cell(row.working_bytes, 1e6), _cell(row.total_bytes, 1e6)) for row in rows]
    print_table("Median time, and memory on one device", ("Case", "ms", "Working MB", "All MB"), cells)
    print(machine_line(machine))
    return 0


def _cell(value: float | None, unit: float = 1) -> str:
    return "" if value is None else f"{value / unit:,.2f}"


def run(arguments: Arguments) -> int:
    if arguments.suite != "pairs":
        return run_suite(arguments)
    if arguments.peers:
        require_installed("torch", "rotary_embedding_torch")
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the GPU's memory too
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that counts its memory would log each use
    rows = []
    for case in arguments.cases():
        logger.info("Measuring %s at %s", case.encoding, list(case.shape))
        rows.append(measure(case, arguments) | describe_machine(make_mesh(1)))
    if arguments.plot is not None:
        write_atomically(arguments.plot, draw_attention(rows))
    if arguments.json:
        print_json(rows)
    else:
        show(rows)
    return 0
