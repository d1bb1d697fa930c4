"""The `hubert` command. Only the module of the chosen command is imported, so that help is instant."""

import gc
import logging
import os
import pkgutil
import signal
import sys
from collections.abc import Callable
from typing import Any

from hubert_lightning.errors import UserError
from hubert_lightning.system.allocator import use_huge_pages
from hubert_lightning.system.ranks import launch_rank
from hubert_lightning.system.signals import record_signals
from hubert_lightning.system.slurm import own_job, requeueing_on

# A command is a typed function, given as module:name, and the number of its arguments that are positional.
COMMANDS = {
    "demo": ("cli.demo:demo", 0, "Run the whole loop on synthetic speech."),
    "run": ("pipeline.run:run", 1, "Run a recipe here, or submit it to SLURM."),
    "status": ("pipeline.status:status", 1, "Show how far a run has come."),
    "cancel": ("pipeline.slurm.submit:cancel", 1, "Cancel a run's SLURM jobs."),
    "prepare": ("prepare.prepare:prepare", 2, "Turn audio files into a corpus of shards."),
    "cluster": ("units.cluster:cluster", 2, "Fit k-means or a Kohonen net to a corpus's features."),
    "label": ("units.label:label", 3, "Give every frame of a corpus its unit."),
    "evaluate": ("evaluation.quality:evaluate", 1, "Score labels against phone times."),
    "sweep": ("evaluation.layers:sweep", 2, "Score every layer of a model, and choose the best to cluster."),
    "abx": ("evaluation.abx:abx", 2, "Give the ABX error of a model's layers or a codebook's units."),
    "finetune": ("pipeline.run:finetune", 1, "Fine-tune a model for recognition."),
    "probe": ("pipeline.run:probe", 1, "Train SUPERB's probes on a frozen model."),
    "transcribe": ("inference.transcribe:transcribe", 2, "Turn speech into text."),
    "score": ("evaluation.score:score", 2, "Give a recogniser's error rates, with intervals."),
    "align": ("inference.align:align", 3, "Find the times of a transcript's words and symbols."),
    "ngram": ("inference.ngram:ngram", 2, "Build a language model from text or transcripts."),
    "units": ("inference.extract:units", 2, "Print the units of any audio."),
    "features": ("inference.extract:features", 2, "Write a model's layer outputs for any audio."),
    "import": ("cli.import_model:import_model", 2, "Convert another tool's model or k-means file."),
    "export": ("publish.export:export", 2, "Write a model and its card, for transformers or for publishing."),
    "export-codebook": ("units.cluster:export_codebook", 2, "Write a codebook that online clustering has learned."),
    "export-labels": ("interop.fairseq_labels:export_labels", 3, "Write a corpus and its labels for fairseq."),
    "report": ("report.report:report", 1, "Write a run's results as one HTML page."),
    "compare": ("report.compare:compare", 1, "Show how runs differ in their settings, scores and cost."),
    "info": ("cli.info:info", 1, "Describe a corpus, labels, a codebook or a model."),
    "doctor": ("doctor.doctor:doctor", 0, "Check FAISS, communication and training on this hardware."),
    "dashboard": ("training.dashboard:dashboard", 0, "Save the dashboard to a wandb project."),
    "stage": ("pipeline.execute:stage", 2, "Run one stage of a run. SLURM jobs call this."),
}
LIGHTNING_COMMANDS = {
    "fit": "Train a model (LightningCLI).",
    "validate": "Score a checkpoint on the validation corpus (LightningCLI).",
    "test": "Score a checkpoint on the test corpus (LightningCLI).",
    "predict": "Print a checkpoint's predictions for the test corpus (LightningCLI).",
}


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("fit", "stage"):
        record_signals([signal.SIGUSR1])  # SLURM's warning may come while torch is still loading
    use_huge_pages()
    _log_to_standard_error()
    try:
        # So may a grace time's SIGTERM.
        with requeueing_on([signal.SIGTERM] if name in ("fit", "stage") and own_job() else []):
            _dispatch(name, arguments)
    except BrokenPipeError:  # as with `| head`
        os._exit(128 + signal.SIGPIPE)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to continue.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def _dispatch(name: str, arguments: list[str]) -> None:
    if name in ("-h", "--help"):
        summaries = {name: summary for name, (_, _, summary) in COMMANDS.items()} | LIGHTNING_COMMANDS
        print(
            "usage: hubert COMMAND [--help] [--import MODULE] ...\n",
            *(f"  {n:<17}{text}" for n, text in summaries.items()),
            sep="\n",
        )
        return
    arguments = _import_users_code(arguments)
    if name in LIGHTNING_COMMANDS:
        _load("fit.lightning_cli:run_lightning")(name, arguments)
    elif name in COMMANDS:
        from hubert_lightning.cli.command import call

        target, positionals, _ = COMMANDS[name]
        call(name, _load(target), positionals, arguments)
    else:
        raise UserError(f"There is no command {name}. `hubert --help` lists them.")


def _load(target: str) -> Callable[..., Any]:
    """The libraries' objects last as long as the process. Searching them for garbage would take up to two seconds."""
    is_fresh = "torch" not in sys.modules
    gc.disable()
    try:
        return pkgutil.resolve_name(f"hubert_lightning.{target}")
    finally:
        if is_fresh:
            gc.freeze()
        gc.enable()


def _import_users_code(arguments: list[str]) -> list[str]:
    """Every command takes `--import`, by which the user allows files to name the classes of a module."""
    from hubert_lightning.settings.classes import import_code, import_inherited

    import_inherited()
    others, words = [], iter(arguments)
    for word in words:
        option, equals, value = word.partition("=")
        if option != "--import":
            others.append(word)
        elif module := value if equals else next(words, ""):
            import_code(module)
        else:
            raise UserError("--import needs the name of a module, or a .py file.")
    return others


def _log_to_standard_error() -> None:
    logger = logging.getLogger("hubert_lightning")
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
    logger.propagate = False
    logger.setLevel(logging.INFO if launch_rank() == 0 else logging.WARNING)
