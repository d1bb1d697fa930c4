"""What a run says of its audio before it starts, and refuses."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.data.transcripts import ALWAYS_SCORED_SECONDS
from hubert_lightning.errors import UserError
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.pipeline.inputs import Input
from hubert_lightning.pipeline.plan import Plan
from hubert_lightning.pipeline.probes import require_phones_not_words
from hubert_lightning.runs.stages import Stage
from hubert_lightning.runs.usage import (
    CRAMPED,
    HELD_OUT,
    LONG,
    SHORT,
    UNKNOWN_WORD,
    UNTRANSCRIBED,
    Lengths,
    Usage,
    duration,
    leak_caution,
    trained_on_caution,
)

PAPER_PASSES, TOO_MANY_PASSES = 500, 2000  # base makes 527 over LibriSpeech in its two rounds
SMALL_HOUR_HOURS, SMALL_HOURS = 1.5, 30


class Briefing:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self.plan, self._folder = plan, folder
        self._begun = {stage.name for stage in plan.begun}
        self._lengths: dict[str, Lengths] = {}
        self.usages = [
            Usage(stage, [self._measure(each) for each in plan.training[stage.name][0]])
            for stage in plan.stages
            if stage.kind == "train"
        ]

    def require_enough(self) -> None:
        """Of the stages that have not begun."""
        for usage in (usage for usage in self.usages if usage.stage.name not in self._begun):
            if usage.stage.facts.get("probe") == "phones" and not usage.stage.settings["data"].get("lexicon"):
                train, valid = self.plan.training[usage.stage.name]
                for each in (*train, valid):
                    require_phones_not_words(self._measure(each), each.name)
            shares = usage.shares
            files, hours = sum(shares.values(), np.zeros(2)).tolist()
            if max(files, hours) > 0.5 or usage.has_empty_corpus:
                remedy = self._remedy(usage, max(shares, key=lambda reason: shares[reason].max()))
                whole = "" if max(files, hours) > 0.5 else "all of one corpus, "
                raise UserError(
                    f"{usage.stage.name} would leave out {whole}{files:.0%} of the files and {hours:.0%} of the hours: "
                    f"{usage.reasons}. {remedy}."
                )
            if usage.stage.settings["data"].keys() & {"symbols", "pieces"}:
                self._require_scorable(usage.stage)

    @property
    def cautions(self) -> list[str]:
        leaks = [leak_caution(usage.stage) for usage in self.usages if usage.stage.facts["leaks"]]
        leaks += [trained_on_caution(stage) for stage in self.plan.stages if stage.facts.get("trained_on")]
        rounds = self._longest_line()
        if (passes := sum(usage.passes for usage in rounds)) <= TOO_MANY_PASSES:
            return leaks
        seconds = max(usage.seconds for usage in rounds)
        steps = math.ceil(
            PAPER_PASSES * seconds / sum(usage.stage.settings["data"]["batch_seconds"] for usage in rounds)
        )
        remedy = f"--trainer.max_steps={steps} makes about {PAPER_PASSES}"
        if recipe := self._fitting_recipe(rounds[-1].stage, seconds / 3600):
            remedy = f"The recipe `{recipe}` fits this much audio; or {remedy}"
        return [
            *leaks,
            f"This recipe makes {passes:,.0f} passes over {duration(seconds)} of audio, where the paper makes about "
            f"{PAPER_PASSES}. {remedy}.",
        ]

    def _longest_line(self) -> list[Usage]:
        """Of rounds that build on each other. Arms that only share their labels do not add up."""
        lines: dict[str, list[Usage]] = {}  # by the file that a stage makes

        def longest(found: Iterable[list[Usage]]) -> list[Usage]:
            return max(found, key=lambda line: sum(usage.passes for usage in line), default=[])

        for stage in self.plan.stages:
            own = [usage for usage in self.usages if usage.stage is stage and stage.trains_a_round]
            lines |= dict.fromkeys(stage.outputs, longest(lines.get(path, []) for path in stage.inputs) + own)
        return longest(lines.values())

    def _fitting_recipe(self, stage: Stage, hours: float) -> str | None:
        shape = self.plan.models.planned[stage.name]
        if self.plan.models.uses_teacher or hours > SMALL_HOURS or not isinstance(shape, EncoderConfig):
            return None
        if shape.width < EncoderConfig.width:  # it is a small one already
            return None
        if shape.input_spec.sees:
            return "av-small" if shape.input_spec.hears else "visual-small"
        return "small-hour" if hours <= SMALL_HOUR_HOURS else "small"

    def _measure(self, each: Input) -> Lengths:
        if each.location not in self._lengths:
            stages = (stage for stage in self.plan.begun if stage.kind == "prepare")
            is_ours = any(stage.settings.get(each.name) == each.fingerprint for stage in stages)
            if isinstance(each.audio, Corpus):
                lengths = Lengths.of_corpus(each.audio)
            elif is_ours and Corpus.exists(self._folder / each.location):
                lengths = Lengths.of_corpus(Corpus(self._folder / each.location))
            else:
                assert each.preparation
                leave_out = each.preparation.get("leave_out", [])
                lengths = Lengths.of_source(each.audio, each.preparation["max_seconds"], leave_out)
            self._lengths[each.location] = lengths
        return self._lengths[each.location]

    def _remedy(self, usage: Usage, reason: str) -> str:
        name = usage.stage.name.removesuffix(".train")
        any_round_has_begun = any(stage.trains_a_round for stage in self.plan.begun)
        scope = f"rounds.{name}." if any_round_has_begun else ""
        return {
            SHORT: f"To train on them, add --{scope}data.min_seconds={math.floor(usage.shortest * 10) / 10:g}",
            LONG: f"List shorter segments in a manifest, or add {self._longer_packs(usage.stage, usage.longest)}",
            UNTRANSCRIBED: "Train on a manifest of the transcribed files alone, with segments of under 600 s",
            UNKNOWN_WORD: "Give a lexicon that has the transcripts' words",
            CRAMPED: "Check that the transcripts belong to the audio",
            HELD_OUT: "Validate on a smaller part of the audio",
        }[reason]

    def _require_scorable(self, stage: Stage) -> None:
        valid = self._measure(self.plan.training[stage.name][1])
        longest = valid.num_samples.max(initial=0) / SAMPLE_RATE
        if len(valid.seconds) and not valid.is_estimate and not any(valid.texts()):
            raise UserError(
                "The validation recordings are over 600 s, so they are cut and their transcripts are not used. "
                f"To score {stage.part}, list their segments in a manifest."
            )
        if longest > max(stage.settings["data"]["pack_seconds"], ALWAYS_SCORED_SECONDS):
            raise UserError(
                f"The validation audio has an utterance of {longest:.0f} s, and {stage.part} scores each one whole. "
                f"List shorter segments in a manifest, or add {self._longer_packs(stage, longest)}."
            )

    def _longer_packs(self, stage: Stage, seconds: float) -> str:
        pack, place = math.ceil(seconds), self.plan.trainings[stage.name].place
        return f"--{place}.data.pack_seconds={pack} --{place}.data.batch_seconds={pack * stage.packs_per_update}"
