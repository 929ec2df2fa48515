"""The commands that make checkpoints and bundles. They need the `export` extra."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Option

from edge.cli.options import (
    Changes,
    CheckpointPath,
    Device,
    Epochs,
    LearningRate,
    MaxDrop,
    ModelName,
    Observer,
    Regions,
    SourceCheckpoint,
    TrainingBatch,
    TrainingData,
    parse_changes,
)
from edge.models import model_class, model_names, require_model
from edge.runtime.errors import EdgeError

log = logging.getLogger(__name__)


def export(
    model: ModelName,
    int8: Annotated[bool, Option("--int8", help="Quantize. Otherwise FP16 on a GPU, FP32 on a CPU.")] = False,
    fp8: Annotated[bool, Option("--fp8", help="As --int8, but a transformer's gpu variant is FP8.")] = False,
    checkpoint: SourceCheckpoint = None,
    calib: Annotated[Path | None, Option(help="Inputs to calibrate on: a folder or a ROWS file.")] = None,
    data: Annotated[Path | None, Option(help="Labelled data to check accuracy on.")] = None,
    out: Annotated[Path | None, Option(help="By default, bundles/MODEL.")] = None,
    target: Annotated[str | None, Option(help="Write only the gpu or the cpu variant.")] = None,
    max_drop: MaxDrop = 1.0,
    observer: Annotated[str | None, Option(help="mse (the default), max, percentile or entropy.")] = None,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Seeded weights, for timing only.")
    ] = False,
    regions: Regions = None,
    changes: Changes = None,
    device: Device = 0,
) -> None:
    """Write a bundle: ONNX stages, a probe and a report."""
    from edge.runtime.bundle import REPORT, check_destination

    require_model(model)
    if target not in (None, "gpu", "cpu"):
        raise EdgeError(f"unknown target {target!r}; choose gpu or cpu")
    if fp8 and (int8 or target == "cpu"):
        raise EdgeError("--fp8 is for the gpu variant, in place of --int8")
    if not (int8 or fp8) and (calib or data or observer):
        raise EdgeError("--calib, --data and --observer are for INT8; add --int8")
    if random_weights and checkpoint:
        raise EdgeError("give either --checkpoint or --random-weights")
    if observer and not (calib or data or random_weights):
        raise EdgeError("--observer needs inputs to observe; add --calib or --data")
    out = out or Path("bundles", model)
    check_destination(out)

    from edge.backends.reference import torch_device
    from edge.export.bundling import build_engines_if_possible, export_bundle
    from edge.models.prompted import PromptedModel
    from edge.models.sources import find_checkpoint, random_checkpoint
    from edge.quantize import Budget, calibrate, calibrate_synthetic, stored_plan
    from edge.tasks import task_named
    from edge.training.speed import keep_freed_memory

    transformer = issubclass(model_class(model), PromptedModel)
    if fp8 and not transformer:
        raise EdgeError(f"--fp8 is for transformers; export {model} with --int8")
    if observer and transformer:
        raise EdgeError(f"--observer is for convolutions, and {model} has none")
    targets = ["fp8" if fp8 and name == "gpu" else name for name in ([target] if target else ["gpu", "cpu"])]
    budget = Budget(max_drop, observer or "mse", targets)
    if random_weights:
        source = random_checkpoint(model, parse_changes(changes, regions))
    else:
        source = find_checkpoint(model, checkpoint, parse_changes(changes, regions))
    if not (int8 or fp8):
        plan = None
    elif not any(stage.quantizable for stage in source.model.stages().values()):
        raise EdgeError("this model has no convolutions to quantize; export it without --int8")
    elif calib or data:
        task, media = task_named(source.model.task), source.model.settings.media
        words = source.model.vocabulary
        labelled = (
            task.in_terms_of(words.tokenizer, words.labels, task.read(data, "val", media)) if data else None
        )
        observed, held_out = (
            (task.read_unlabelled(calib, media), labelled) if calib else (labelled or [], None)
        )
        keep_freed_memory()
        plan = calibrate(source.model.to(torch_device(device)), observed, held_out, budget)
        source.model.cpu()
    elif random_weights:
        plan = calibrate_synthetic(source.model, budget)
    else:
        plan = stored_plan(source.plan, budget)
    bundle = export_bundle(replace(source, plan=plan), out, budget.targets, checked_now=bool(calib or data))
    build_engines_if_possible(bundle, device)
    log.info("wrote %s; its report is %s", out, out / REPORT)


def train(
    model: ModelName,
    data: TrainingData,
    out: CheckpointPath,
    teacher: Annotated[Path | None, Option(help="A bundle that labels the inputs of --data.")] = None,
    questions: Annotated[Path | None, Option(help="A file of questions for the teacher to answer.")] = None,
    questions_each: Annotated[int, Option(help="The most that it is asked about one photo.")] = 40,
    labelled: Annotated[
        list[Path] | None, Option(help="With --teacher, data to learn from as it is. Repeatable.")
    ] = None,
    epochs: Epochs = None,
    batch_size: TrainingBatch = None,
    learning_rate: LearningRate = None,
    seed: int = 0,
    max_drop: MaxDrop = 1.0,
    observer: Observer = "mse",
    regions: Regions = None,
    changes: Changes = None,
    device: Device = 0,
) -> None:
    """Train a model and calibrate it for INT8. If it is stopped, the same command resumes."""
    require_model(model)
    if not teacher and (questions or labelled):
        raise EdgeError("--questions and --labelled go with --teacher")

    from edge.backends.reference import torch_device
    from edge.models.checkpoint import check_destination
    from edge.quantize import Budget
    from edge.training.loop import Schedule
    from edge.training.speed import keep_freed_memory
    from edge.training.teaching import Teacher
    from edge.training.trainer import trainer_class

    check_destination(out)
    keep_freed_memory()
    cls, budget = model_class(model), Budget(max_drop, observer)
    kind, settings, record = trainer_class(cls), cls.defaults.changed(parse_changes(changes, regions)), {}
    if teacher:
        Schedule(1, 1, 1.0).changed(epochs, batch_size, learning_rate, seed)  # Refused before the long part.
        for path in labelled or []:
            path.stat()
        teaching = Teacher(teacher, questions, questions_each, device)
        data = [teaching.label(cls.task, settings.media, data), *(labelled or [])]
        record = teaching.describe()
    trainer = kind(data, settings, out)
    schedule = trainer.schedule().changed(epochs, batch_size, learning_rate, seed)
    trainer.train(trainer.new_model(cls, seed).to(torch_device(device)), schedule, budget, record)
    int8 = " --int8" if trainer.settings.backbone else ""
    log.info("wrote %s; next: edge export --model %s --checkpoint %s%s", out, model, out, int8)


def prune(
    model: ModelName,
    data: TrainingData,
    out: CheckpointPath,
    checkpoint: SourceCheckpoint = None,
    speedup: Annotated[
        float | None, Option(help="How many times as fast the backbone must be. By default 1.3.")
    ] = None,
    max_loss: Annotated[
        float | None, Option(help="Instead, the points of accuracy that pruning may lose.")
    ] = None,
    seed: int = 0,
    max_drop: MaxDrop = 1.0,
    observer: Observer = "mse",
    changes: Changes = None,
    device: Device = 0,
) -> None:
    """Drop residual blocks, fit the head to what is left, and calibrate for INT8."""
    require_model(model)

    from edge.backends.reference import torch_device
    from edge.models.checkpoint import check_destination
    from edge.models.sources import STARTERS, find_checkpoint
    from edge.pruning import run
    from edge.quantize import Budget
    from edge.training.speed import keep_freed_memory
    from edge.training.trainer import trainer_class

    if out.resolve().is_relative_to((checkpoint or STARTERS).resolve()):
        raise EdgeError("pruning never changes its input checkpoint; choose another --out")
    check_destination(out)
    keep_freed_memory()
    goal = run.Goal(1.3 if speedup is None and max_loss is None else speedup, max_loss)
    budget, kind = Budget(max_drop, observer), trainer_class(model_class(model))
    source = find_checkpoint(model, checkpoint, parse_changes(changes))
    trainer = kind(data, source.model.settings, out)
    source.model.to(torch_device(device))
    run.prune(source, trainer, goal, budget, seed)
    log.info("wrote %s; next: edge export --model %s --checkpoint %s --int8", out, model, out)


def models() -> None:
    """List the models, and the settings that --set changes."""
    for name in sorted(model_names()):
        cls = model_class(name)
        print(f"{name} ({cls.task}): {cls.__doc__}")
        for key, value in asdict(cls.defaults).items():
            print(f"  {key}={value}")
