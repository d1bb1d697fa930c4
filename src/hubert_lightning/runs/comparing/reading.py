"""From the folders that a user names to their arms."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hubert_lightning.errors import UserError
from hubert_lightning.runs.comparing.arm import UNKNOWN, Arm, Data, code_of, dotted, known
from hubert_lightning.runs.comparing.training import PLACES, fit_arm, is_training_folder, listed, spelling, training_arm
from hubert_lightning.runs.costs import stage_cost, total
from hubert_lightning.runs.stages import ERROR_FILE, FINETUNE, GONE, Run, Stage
from hubert_lightning.system.files import RUN_FILE, fingerprint, has_writer, read_json
from hubert_lightning.training.logged import read_metrics

# The worst state of its stages stands for a run or a set of units.
STATES = ("failed", "running", "outdated", "stopped", "waiting", "done")
# The options of a command that change what its figures mean, and not merely how good they are.
MEASURED_WITH = {
    "score": ("fold_case", "drop_punctuation"),
    "sweep": ("clusters", "minutes", "symbols", "transcripts"),
    "abx": ("context", "span", "subsample"),
}


def read_arms(folders: list[Path]) -> tuple[list[Arm], list[str]]:
    """Also says which folders are left out and why, since a pattern such as runs/* may match anything."""
    chosen: dict[Path, set[str]] = {}  # a run, and those of its parts that were named. "" stands for all.
    left_out = []
    for given in folders:
        folder = Path(given).resolve()
        if not folder.exists():
            raise UserError(f"{given} does not exist. Give the folders of `hubert run` or `hubert fit`.")
        if (folder.parent / RUN_FILE).is_file() and not (folder / RUN_FILE).is_file():
            chosen.setdefault(folder.parent, set()).add(folder.name)
        elif (folder / RUN_FILE).is_file() or is_training_folder(folder):
            chosen.setdefault(folder, set()).add("")
        else:
            left_out.append(f"{given} is left out, as it is not the folder of `hubert run` or `hubert fit`.")
    arms = []
    for (folder, parts), name in zip(chosen.items(), _names(list(chosen)), strict=True):
        try:
            found = (
                _RunReader(name, Run.open(folder)).arms() if (folder / RUN_FILE).exists() else [fit_arm(name, folder)]
            )
        except (UserError, OSError, ValueError) as error:
            left_out.append(f"{name} is left out, as it cannot be read: {error}")
        else:
            owners = [arm.part.partition("/")[0] for arm in found]  # a round may have several sets of units
            arms += [arm for arm, owner in zip(found, owners, strict=True) if parts & {"", owner}]
            others = sorted(parts - {"", *owners})
            left_out += [f"{name}/{part} is left out, as that run trains or scores nothing there." for part in others]
    if not arms:
        raise UserError(" ".join(["There is nothing to compare.", *left_out[:3]]))
    return arms, left_out


def _names(folders: list[Path]) -> list[str]:
    """Each without the start that all the paths share."""
    shared = os.path.commonpath([folder.parent for folder in folders]) if folders else ""
    return [str(folder.relative_to(shared)).encode(errors="replace").decode() for folder in folders]


def _own_file(identity: Any, path: str) -> Data:
    """All of what a measurement knows it by. A noised copy of a test set has the same names and sizes."""
    return Data(identity if isinstance(identity, str) else fingerprint(identity), Path(path).name)


class _RunReader:
    def __init__(self, name: str, run: Run) -> None:
        self.name, self.run, self.outdated = name, run, run.outdated()
        self.metrics = {stage.name: read_metrics(self._folder(stage)) for stage in run.stages if stage.kind == "train"}
        self.costs = {stage.name: stage_cost(run, stage, self.metrics.get(stage.name, [])) for stage in run.stages}
        self.sources = {call["corpus"]: Path(call["source"]).name for call in run.calls("prepare")}
        self.fingerprints: dict[str, str] = {}
        """Of all that its stages read, as they found it. So nothing need still be there, nor any server answer."""
        for stage in run.stages:
            noted = run.inputs_file(stage).exists() and stage.name not in self.outdated
            found = run.made_from(stage) if noted else run.present_inputs(stage, remote=False)
            for path, each in zip(stage.inputs, found, strict=False):
                if each and each != GONE:
                    self.fingerprints.setdefault(path, each)

    def arms(self) -> list[Arm]:
        arms = [self._whole()]
        for stage in self.run.stages:
            if stage.kind == "evaluate":
                arms += self._units(stage)
            elif stage.kind == "train":
                arms.append(self._training(stage))
            elif stage.kind == "measure":
                arms.append(self._measure(stage))
        return arms

    def _whole(self) -> Arm:
        run = self.run
        work = [stage for stage in run.stages if stage.kind != "report"]
        cost = total(self.costs[stage.name] for stage in work)
        settings: dict[str, Any] = {"recipe": run.recipe, "code": code_of(cost)}
        settings |= {split: self._data(places, "corpus") for split, places in run.corpora.items()}
        for stage in run.stages:
            if stage.name == "prepare":
                settings |= dotted({"prepare": stage.settings["prepare"]})
        arm = Arm(self.name, "", "run", self._state(work), settings, cost)
        if failed := [stage for stage in run.stages if self._state([stage]) == "failed"]:
            arm.cause = f"{failed[0].name}: {run.note(failed[0], ERROR_FILE)}"
        return arm

    def _training(self, stage: Stage) -> Arm:
        call, stored = stage.calls[0], stage.settings
        model = dict(stored["model"])
        if model.get("init_from") and "encoder" in model:  # its shape is that of the model that it starts from
            model["encoder"] = call["model"].get("encoder", {}) if stage.trains_a_round else {}
        data = stored["data"] | {key: self._data(listed(call["data"].get(key)), kind) for key, kind in PLACES.items()}
        data["sampling"] = call["data"].get("sampling") or {}
        settings = {"task": stage.task, "model": model, "data": data, "trainer": stored["trainer"]}
        metrics = [] if stage.name in self.outdated else self.metrics[stage.name]
        cost, folder = self.costs[stage.name], self._folder(stage)
        arm = training_arm(self.name, stage.part, folder, settings, metrics, self._state([stage]), cost)
        if stage.name in self.outdated:
            arm.scores = {}
        if arm.targets is UNKNOWN:
            arm.targets = [self.name, call["data"]["valid_labels"]]
        if "frame rate" in arm.basis:
            arm.basis["frame rate"] = stage.facts.get("frame_rate", arm.basis["frame rate"])
        return arm

    def _units(self, stage: Stage) -> Iterator[Arm]:
        makers = [each for each in self.run.stages if each.part == stage.part and each.kind != "train"]
        clustering = next((each.settings for each in makers if each.kind == "cluster"), {})
        cost = total(self.costs[each.name] for each in makers)
        for number, (call, output) in enumerate(zip(stage.calls, stage.outputs, strict=True)):
            path, settings = self.run.folder / output, {}
            scores = read_json(path) if path.exists() and stage.name not in self.outdated else {}
            if number < len(clustering.get("targets", ())):
                settings = dotted({"targets": clustering["targets"][number]})
                settings["train"] = self._data(self.run.corpora["train"], "corpus")
            basis = {
                "validation audio": self._data(self.run.corpora["valid"], "corpus"),
                "phone times": stage.settings["phones"] or UNKNOWN,
                "number of units": scores.get("clusters", UNKNOWN),
            }
            part = call["folder"].removesuffix("/units")
            yield Arm(self.name, part, "units", self._state(makers), settings, cost, scores, basis)

    def _measure(self, stage: Stage) -> Arm:
        call, state = stage.calls[0], self._state([stage])
        settings = {name: value for name, value in stage.settings.items() if name not in ("errors", "out", "device")}
        key = "corpus" if "corpus" in settings else "source"
        places = listed(call["arguments"][key])
        if f"{places[0].rstrip('/')}/corpus.json" in stage.inputs:
            settings[key] = self._data(places, "corpus")
        else:
            settings[key] = _own_file(settings[key], places[0])
        for name in ("lm", "lexicon", "tune", "phones"):
            if call["arguments"].get(name):
                settings[name] = _own_file(settings[name], call["arguments"][name])
        model = call["arguments"]["model"]
        is_named = model in call["reads"] or settings["model"] == model  # the run's own, or such as mfcc
        settings["model"] = call["subject"] if is_named else _own_file(settings["model"], model)
        basis = {
            "audio": settings[key],
            "phone times": settings.get("phones") or UNKNOWN,
            "way of scoring": [settings.get(name) for name in MEASURED_WITH.get(call["command"], ())],
        }
        if call["command"] == "score" and call["subject"] == FINETUNE:
            basis["spelling of the transcripts"] = spelling(dotted(self.run.stage(FINETUNE).settings))
        scores = {}
        if state == "done":
            stored = read_json(self.run.folder / stage.outputs[0])
            scores = stored["row"] | {"features": None}
            if call["command"] == "score":
                scores["wer_interval"] = stored["result"]["wer_interval"]
        return Arm(self.name, stage.part, call["command"], state, settings, self.costs[stage.name], scores, basis)

    def _data(self, places: list[str], kind: str) -> Any:
        found = []
        for place in places:
            digest = self.fingerprints.get(f"{place.rstrip('/')}/{kind}.json")
            name = self.sources.get(place, Path(place).name) if kind == "corpus" else ""
            found.append(Data(digest, name) if digest else UNKNOWN)
        return known(found)

    def _state(self, stages: list[Stage]) -> str:
        """From the folder alone. `hubert status` also asks SLURM."""
        states = set()
        for stage in stages:
            if stage.name in self.outdated:
                states.add("outdated")
            elif all((self.run.folder / output).exists() for output in stage.outputs):
                states.add("done")
            elif has_writer(self.run.notes(stage)):
                states.add("running")
            elif self.run.note(stage, ERROR_FILE):
                states.add("failed")
            else:
                states.add("stopped" if self.run.has_begun(stage) else "waiting")
        worst = min(states, key=STATES.index, default="done")
        return "stopped" if worst == "waiting" and "done" in states else worst

    def _folder(self, stage: Stage) -> Path:
        return (self.run.folder / stage.outputs[0]).parent
