"""The words that a run's page opens with, and the command that should come next."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from anyshift.data.class_map import MAP_ADVICE
from anyshift.data.manifest import from_record
from anyshift.data.names import format_list
from anyshift.evaluation.metrics import Recall
from anyshift.field.commands import command_line, path_or, reading_flags, unused_name
from anyshift.field.estimate import LOW_ACCURACY, WIDEST_USEFUL, Estimate
from anyshift.model.model import Model, Run
from anyshift.model.predictor import AUTO, NO_ADAPTER
from anyshift.model.site import SOURCE
from anyshift.report.answered import Answered, Scoring
from anyshift.report.scoring import Scored

LEAST_PROVEN_RECALL = 0.5  # a rare class whose interval reaches below this has too few images


class Step(NamedTuple):
    advice: str
    command: str


class Verdict(NamedTuple):
    tone: Literal["good", "warning", "bad"]
    headline: str
    reasons: str
    step: Step


@dataclass(frozen=True)
class Steps:
    """The commands that may follow a report, with the paths and flags that it was given."""

    run: Run
    model: Model
    scoring: Scoring
    data: Any = None

    def report(self, advice: str) -> Step:
        words = self._words("report", "--data", "IMAGES", "--out", "report.html")
        return Step(advice, command_line(*words))

    def inspect(self) -> Step:
        sources = [from_record(x) for x in self.model.record.get("data", {}).get("sources", [])]
        paths = [str(x) if Path(x).exists() else "DATA" for x in sources] or ["DATA"]
        command = command_line("inspect", *paths, *reading_flags(sources, {}))
        return Step("Look for faults in the source's images and labels:", command)

    def label(self) -> Step:
        advice = "Label the images that will teach it most, and then update it:"
        return Step(advice, self._on_data("label", "--labels", "labels.csv"))

    def sample(self, advice: str = "Label a random sample, which measures it:") -> Step:
        return Step(advice, self._on_data("label", "--labels", "sample.csv", "--random"))

    def update(self) -> Step:
        advice = "Update it with these labels, and judge the new model on other images:"
        flags = "--labels", path_or(self.data, "LABELS"), "--out", unused_name("updated")
        return Step(advice, self._on_data("update", *flags))

    def deploy(self) -> Step:
        if (adapter := self.scoring.adapt) not in (None, NO_ADAPTER):
            flags = ["--adapt", str(adapter), "--out", unused_name("adapted")]
            flags += ["--shares", path_or(self.scoring.shares, "SHARES")] * (adapter == AUTO)
            for key, value in (self.scoring.adapter_settings or {}).items():
                flags += ["--set", f"{key}={value}"]
            words = self._words("adapt", path_or(self.data, "IMAGES"), *flags)
            advice = f"These figures are with {adapter}. Save the model as it adapts here:"
            return Step(advice, command_line(*words, *reading_flags([self.data], {})))
        if self.model.rule and self.model.rule.guarantees:
            return Step(
                "It has its guarantee, so put it to use:", command_line(*self._words("serve"))
            )
        return self.sample("For a guarantee, label a random sample, and then calibrate it:")

    def _on_data(self, verb: str, *flags: str) -> str:
        words = self._words(verb, path_or(self.data, "IMAGES"), *flags)
        return command_line(*words, *reading_flags([self.data], self.scoring.names))

    def _words(self, verb: str, *rest: str) -> list[str]:
        site = self.model.site
        if site == SOURCE and verb in ("update", "adapt"):  # these never write that site
            site = "NEW-SITE"
        flag = ["--site", site] if len(self.model.sites) > 1 else []
        return [verb, path_or(self.run, "RUN"), *rest, *flag]


def without_target(model: Model, steps: Steps) -> Verdict:
    """Judge a model by its source alone."""
    score, chance = model.active_site.history.validation, 1 / len(model.classes)
    reasons = "Only images from where it will be used can show that."
    if score:
        basis = "held-out source images" if score.basis == "held-out" else "source images"
        how = "" if score.basis == "held-out" else " in cross-validation"
        figure = f"It gets {score.accuracy:.1%} of {score.images:,} {basis} right{how}."
        if score.balanced_accuracy <= chance < 1:
            reasons = f"{figure} {_beside_guessing(score.balanced_accuracy, chance)}"
            return Verdict("bad", "The model has not learnt its classes.", reasons, steps.inspect())
        reasons = f"{reasons} {figure}"
    step = steps.report("Write this report on such images, with or without labels:")
    return Verdict("warning", "How well the model does elsewhere is not known.", reasons, step)


def on_target(
    found: Answered, scored: Scored | None, estimate: Estimate | None, steps: Steps
) -> Verdict:
    """Judge a model on a target. `scored` has only those of its labels that may do so."""
    name, learnt = found.images.name, int(found.learnt.sum())
    cannot = f"The images of {name} cannot judge the model."
    if learnt == len(found.images):
        reasons = "It learnt from all of them, or from others of their clip, patient or lot."
        step = steps.report("Write this report on images that are new to it:")
        return Verdict("warning", cannot, reasons, step)
    if not found.fair.any():
        reasons = "They were chosen for labelling or collected by class, and are no random sample."
        return Verdict("warning", cannot, reasons, steps.report("Report on the whole field:"))
    unlabelled = int((found.fair & ~found.labelled).sum())
    if scored is None:
        verdict = _estimated(name, estimate, steps)
    else:
        verdict = _measured(name, scored, bool(unlabelled), steps)
    notes = [verdict.reasons]
    if scored and unlabelled:
        notes.append(
            f"The other {unlabelled:,} have no label, and this holds for them only if the labelled "
            "ones were picked at random."
        )
    if learnt:
        notes.append(f"This leaves out {learnt:,} that the model learnt from, or that are related.")
    return verdict._replace(reasons=" ".join(notes))


def _measured(name: str, scored: Scored, partly: bool, steps: Steps) -> Verdict:
    mend = steps.label() if partly else steps.update()
    score, report = scored.score, scored.score.by_class
    (low, high), chance = scored.interval or (0, 1), 1 / len(report.recall)
    reasons = (
        f"It gets {score.accuracy:.1%} of {score.images:,} labelled images right "
        f"(90% interval {low:.0%} to {high:.0%})."
    )
    if score.abstained:
        reasons += f" That counts its guess for the {score.abstained:,} that it leaves to a person."
    present = {label: recall for label, recall in report.recall.items() if recall.images}
    label, worst = min(present.items(), key=lambda item: item[1].found / item[1].images)
    if report.uneven:  # the accuracy then hides the rare classes
        constant = (
            f"Always answering '{report.commonest}' would get {report.constant_accuracy:.1%}."
        )
        reasons = f"{_finds(label, worst)} {reasons} {constant}"
    elif worst.high < LOW_ACCURACY:
        reasons = f"{reasons} {_finds(label, worst)}"

    if unknown := score.unknown_classes:  # however rare, it may be the defect that matters
        listed = format_list(f"'{label}' ({count:,})" for label, count in unknown.items())
        reasons = f"It can never answer {listed}. {MAP_ADVICE} {reasons}"
        return Verdict("bad", f"The model lacks some of the classes of {name}.", reasons, mend)
    clearly_weak = min(high, *(recall.high for recall in present.values())) < LOW_ACCURACY
    if high - low > WIDEST_USEFUL and not clearly_weak:
        headline = f"There are too few labels to judge the model on {name}."
        more = steps.report("Write this report on more labelled images:")
        return Verdict("warning", headline, reasons, steps.sample() if partly else more)
    if min(score.balanced_accuracy, score.accuracy if report.uneven else low) <= chance:
        reasons += f" {_beside_guessing(score.balanced_accuracy, chance)}"
        return Verdict("bad", f"On {name}, the model is no better than guessing.", reasons, mend)
    judged = min(score.accuracy, worst.found / worst.images if report.uneven else 1)
    if clearly_weak or judged < LOW_ACCURACY:
        return Verdict("bad", f"On {name}, the model makes too many mistakes.", reasons, mend)
    label, rarest = min(report.recall.items(), key=lambda item: item[1].low)
    if report.uneven and rarest.low < LEAST_PROVEN_RECALL:
        headline = f"There are too few images of '{label}' to judge the model on {name}."
        step = steps.report(f"Add labelled images of '{label}', and write this report again:")
        return Verdict("warning", headline, reasons, step)
    return Verdict("good", f"On {name}, the model does well.", reasons, steps.deploy())


def _estimated(name: str, estimate: Estimate | None, steps: Steps) -> Verdict:
    unknown = f"It takes a few labels to judge the model on {name}."
    if estimate is None or estimate.accuracy is None:
        cause = estimate.reason if estimate else "the model remembers no source images"
        reasons = f"Its accuracy cannot be estimated without them, because {cause}."
        return Verdict("warning", unknown, reasons, steps.sample())
    span = f"{estimate.low:.0%} to {estimate.high:.0%}"
    if estimate.needs_labels and estimate.high >= LOW_ACCURACY:
        reasons = f"Without them, its accuracy may be anywhere from {span}."
        return Verdict("warning", unknown, reasons, steps.sample())
    reasons = (
        f"Its accuracy is estimated at {estimate.accuracy:.0%} (90% interval {span}). Without "
        "labels, that is an informed guess, and it says little about a rare class."
    )
    if estimate.accuracy < LOW_ACCURACY:
        headline = f"On {name}, the model probably makes too many mistakes."
        return Verdict("bad", headline, reasons, steps.label())
    headline = f"On {name}, the model probably does well."
    return Verdict("warning", headline, reasons, steps.sample())


def _finds(label: str, recall: Recall) -> str:
    return f"Of {recall.images:,} labelled '{label}', it finds {recall.found:,}."


def _beside_guessing(balanced_accuracy: float, chance: float) -> str:
    return f"Its mean over classes is {balanced_accuracy:.1%}, and guessing would get {chance:.1%}."
