"""All that a run takes from others: the targets that its rounds name by a path, and the corpora behind them."""

from dataclasses import replace
from pathlib import Path

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.storage import is_url
from hubert_lightning.errors import UserError
from hubert_lightning.pipeline.inputs import Input, open_input
from hubert_lightning.pipeline.recipe import Preparation, Recipe, Units
from hubert_lightning.pipeline.shared_units import SharedUnits, find_units, label_groups
from hubert_lightning.runs.artifacts import fingerprint_of
from hubert_lightning.runs.lenders import maker_elsewhere, run_holding
from hubert_lightning.runs.stages import Run, Stage


class Sharing:
    def __init__(self, recipe: Recipe, out: Path | None = None, finished: Run | None = None) -> None:
        """`finished` is the run in `out`, with only the stages that are done and are to be kept."""
        self._out, self._finished = out, finished
        self._lenders: list[Run] = []
        self.targets: dict[str, list[Units | SharedUnits]] = {}
        """By round, except those that name an earlier one."""
        for name, each in recipe.rounds.items():
            if not isinstance(each.targets, str):
                self.targets[name] = self._open(name, each.targets)
        self.units = [each for targets in self.targets.values() for each in targets if isinstance(each, SharedUnits)]
        self._labelled = [corpus for each in self.units for corpus in each.labels.values() if corpus]
        theirs = [run.locate(each) for run in self._lenders for each in _corpora_of(run)]
        self._corpora = [each for each in dict.fromkeys(self._labelled + theirs) if not is_url(each)]

    @property
    def lender(self) -> Run | None:
        """The run whose audio and phone times serve if none are given."""
        return self._lenders[0] if self._lenders else None

    def audio(self, split: str) -> list[str]:
        """The lender's corpora, or the sources of any that it has yet to prepare."""
        if not self.lender:
            raise UserError(f"Give the audio as --{split}. It can be left out only if the targets are another run's.")
        sources = []
        for location in (self.lender.locate(each) for each in self.lender.corpora[split]):
            if Corpus.exists(location):
                sources.append(location)
            elif maker := maker_elsewhere(f"{location}/corpus.json"):
                sources += [call["source"] for call in maker[1].calls if maker[0].locate(call["corpus"]) == location]
            else:
                raise UserError(
                    f"{location}, which {self.lender.folder} used, has gone. Give its new place as --{split}."
                )
        return sources

    def lent(self, each: Input) -> Input:
        """Another run's corpus in place of a source, if it was prepared from the same audio in the same way."""
        for location in self._corpora if each.is_prepared_here else ():
            if Corpus.exists(location):
                theirs = open_input(each.name, location, Preparation())
                if theirs.is_same(each):
                    return replace(theirs, held_out=each.held_out, leaks=each.leaks)
            elif location in self._labelled and _will_prepare(location, each):
                return replace(each, location=location)
        return each

    def borrowed(self, stages: list[Stage]) -> dict[str, str | None]:
        """The headers of other runs' corpora and labels that these stages read, with their fingerprints."""
        folders = {*self._corpora, *(location for each in self.units for location in each.labels)}
        paths = [path for stage in stages for path in stage.inputs if str(Path(path).parent) in folders]
        return {path: fingerprint_of(Path(), path) for path in paths}

    def _open(self, round_name: str, targets: list[Units | str]) -> list[Units | SharedUnits]:
        opened: list[Units | SharedUnits] = []
        by_codebook: dict[str, SharedUnits] = {}
        for target in targets:
            if isinstance(target, Units):
                opened.append(target)
                continue
            for units in self._find(round_name, target):
                if units.identity and (same := by_codebook.setdefault(units.identity, units)) is not units:
                    same.labels |= units.labels
                    same.names = list(dict.fromkeys(same.names + units.names))
                else:
                    opened.append(units)
        return opened

    def _find(self, round_name: str, target: str) -> list[SharedUnits]:
        path = Path(target).expanduser().resolve()
        if self._out and path.is_relative_to(self._out) and run_holding(path):
            raise UserError(
                f"{target} is in this run's own folder. Name an earlier round alone, or choose a new --out."
            )
        found = find_units(path)
        if found and (lender := run_holding(path)):
            self._lenders.append(lender)
        if not (found := found or self._remembered(round_name, str(path))):
            raise UserError(
                f"rounds.{round_name}.targets: {target} is not an earlier round, and there is no such file or folder. "
                "Give another run's units as RUN/ROUND, a label folder or a codebook, at the place where it is now."
            )
        return found

    def _remembered(self, round_name: str, name: str) -> list[SharedUnits]:
        """Targets that have gone are no loss to a round that has copied their codebook, or has been trained."""
        if not (run := self._finished):
            return []
        for stage in (stage for stage in run.stages if stage.part == round_name):
            if copies := [call["codebook"] for call in stage.calls if call.get("named") == name]:
                return [SharedUnits([name], codebook=run.folder / copies[0])]
            if "shared" in stage.facts:
                groups = zip(stage.facts["shared"], label_groups(run, stage), strict=True)
                return [
                    SharedUnits(names, dict.fromkeys(group), identity=min(group), has_gone=True)
                    for names, group in groups
                    if name in names
                ]
        return []


def _corpora_of(run: Run) -> list[str]:
    stages = (stage.calls[0]["data"] for stage in run.stages if stage.kind == "train")
    trained_on = [each for data in stages for each in (*data["train"], data["valid"])]
    return [*run.corpora["train"], *run.corpora["valid"], *trained_on]


def _will_prepare(location: str, each: Input) -> bool:
    if not (maker := maker_elsewhere(f"{location}/corpus.json")) or not each.preparation:
        return False
    run, stage = maker
    (source,) = (call["source"] for call in stage.calls if run.locate(call["corpus"]) == location)
    is_same_source = Path(source).resolve() == Path(each.preparation["source"]).resolve()
    return is_same_source and stage.settings[Path(location).name] == each.fingerprint
