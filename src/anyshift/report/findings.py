"""Running a model on its held-out images and on a report's targets."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from anyshift.data import ImageSet
from anyshift.field.samples import learnt_images
from anyshift.model.model import Model, Run
from anyshift.model.predictor import AUTO, open_predictor
from anyshift.model.shares import parse_shares
from anyshift.report.answered import Scoring, Target, answer
from anyshift.report.heat_maps import HeatMaps, heat_maps
from anyshift.report.mistakes import DoubtedLabels, doubted_labels
from anyshift.report.scoring import Scored, score_labelled
from anyshift.report.survey import Survey, survey
from anyshift.report.verdict import Steps, Verdict, on_target, without_target


@dataclass(frozen=True)
class Findings:
    verdicts: list[Verdict] = field(default_factory=list)
    judged: list[Scored] = field(default_factory=list)  # the targets' labels behind the verdicts
    scored: list[Scored] = field(default_factory=list)  # all labelled sets, the targets first
    surveys: list[Survey] = field(default_factory=list)
    maps: list[HeatMaps] = field(default_factory=list)
    doubted: DoubtedLabels | None = None


def examine(
    run: Run, model: Model, held_out: ImageSet | None, targets: Sequence[Target], scoring: Scoring
) -> Findings:
    """Answer each set once, and gather what the page says. `run` is the model as it was named."""
    counts = model.record.get("class_counts")
    shares = scoring.shares or ("source" if counts else None)
    expected = parse_shares(shares, model.classes, counts) if shares else None
    adapter = scoring.adapt, scoring.shares if scoring.adapt == AUTO else None
    predictor = open_predictor(model, *adapter, scoring.adapter_settings, scoring.device)
    steps, learnt = Steps(run, model, scoring), learnt_images(model)
    findings = Findings(doubted=doubted_labels(model))
    for given, images, notice in targets:
        found = answer(predictor, images, scoring, learnt)
        findings.maps.append(heat_maps(predictor, found))
        findings.surveys.append(surveyed := survey(model, found, scoring, expected))
        findings.scored.extend(parts := score_labelled(found))
        findings.judged.extend(fair := [part for part in parts if part.fair])
        verdict = on_target(
            found, fair[0] if fair else None, surveyed.estimate, replace(steps, data=given)
        )
        findings.verdicts.append(verdict._replace(reasons=f"{notice} {verdict.reasons}".strip()))
    if held_out:
        found = answer(predictor, held_out, scoring, learnt)
        findings.maps.append(heat_maps(predictor, found))
        findings.scored.extend(score_labelled(found))
    if not targets:
        findings.verdicts.append(without_target(model, steps))
    return findings
