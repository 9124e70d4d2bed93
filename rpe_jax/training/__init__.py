"""Training runs that survive, and the pieces for a loop of your own."""

from rpe_jax._errors import RunError
from rpe_jax.training.compile_cache import use_compile_cache
from rpe_jax.training.config import ExperimentConfig
from rpe_jax.training.devices import use_cpu_cores
from rpe_jax.training.epochs import eval_model, train_one_epoch
from rpe_jax.training.evaluation import evaluate_run
from rpe_jax.training.evaluator import Scores
from rpe_jax.training.experiment import run_experiment
from rpe_jax.training.export import export_run
from rpe_jax.training.hosts import join_hosts
from rpe_jax.training.prediction import predict
from rpe_jax.training.probing import probe_run
from rpe_jax.training.stored import load_model
from rpe_jax.training.timing import measure_epoch_time, measure_inference_time

__all__ = [
    "ExperimentConfig",
    "RunError",
    "Scores",
    "eval_model",
    "evaluate_run",
    "export_run",
    "join_hosts",
    "load_model",
    "measure_epoch_time",
    "measure_inference_time",
    "predict",
    "probe_run",
    "run_experiment",
    "train_one_epoch",
    "use_compile_cache",
    "use_cpu_cores",
]
