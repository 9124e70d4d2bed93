"""Training runs that survive, and the pieces for a loop of your own."""

from rpe_jax._errors import RunError
from rpe_jax.engine import (
    Scores,
    eval_model,
    join_hosts,
    measure_epoch_time,
    measure_inference_time,
    train_one_epoch,
    use_compile_cache,
    use_cpu_cores,
)
from rpe_jax.training.migrations import FORMAT_VERSION as FORMAT_VERSION
from rpe_jax.training.options.config import PLACEMENT as PLACEMENT
from rpe_jax.training.options.config import ExperimentConfig
from rpe_jax.training.options.config import StudyRunConfig as StudyRunConfig
from rpe_jax.training.options.config import TrainingFlags as TrainingFlags
from rpe_jax.training.options.plan import Plan as Plan
from rpe_jax.training.options.plan import differences as differences
from rpe_jax.training.options.presets import PRESETS as PRESETS
from rpe_jax.training.options.presets import described_defaults as described_defaults
from rpe_jax.training.options.resolution import check_names as check_names
from rpe_jax.training.options.resolution import default_keep as default_keep
from rpe_jax.training.options.resolution import make_plan as make_plan
from rpe_jax.training.run.building import build_evaluator as build_evaluator
from rpe_jax.training.run.building import build_model as build_model
from rpe_jax.training.run.building import build_trainer as build_trainer
from rpe_jax.training.run.building import require_room as require_room
from rpe_jax.training.run.building import start_building_kernel as start_building_kernel
from rpe_jax.training.run.checkpoints import saved_steps as saved_steps
from rpe_jax.training.run.experiment import load_as_before as load_as_before
from rpe_jax.training.run.experiment import load_for as load_for
from rpe_jax.training.run.experiment import require_usable as require_usable
from rpe_jax.training.run.experiment import run_experiment
from rpe_jax.training.run.folder import RunFolder as RunFolder
from rpe_jax.training.run.folder import read_record as read_record
from rpe_jax.training.run.loop import Interrupted as Interrupted
from rpe_jax.training.run.loop import stop_requests as stop_requests
from rpe_jax.training.stored.inference import export_run, generate, predict
from rpe_jax.training.stored.inference import predict_with_runs as predict_with_runs
from rpe_jax.training.stored.opening import load_model
from rpe_jax.training.stored.scoring import evaluate_run, probe_run

__all__ = [
    "ExperimentConfig",
    "RunError",
    "Scores",
    "eval_model",
    "evaluate_run",
    "export_run",
    "generate",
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
