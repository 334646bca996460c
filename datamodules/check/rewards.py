"""Tries a run's rewards on the references, and plays the cheat. RL learns whatever a reward pays for."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from mmrl.records.episode import Episode
from mmrl.records.prompt import Prompt
from mmrl.rewards import Completion
from mmrl.rewards.runtime.completions import prompt_fields
from mmrl.rewards.runtime.purpose import is_named_for_form
from mmrl.rewards.scoring import RewardSet
from mmrl.utils.errors import MMRLError, RecordError, RewardError

from ..prompts import PromptDataset
from . import probes
from .records import DatasetStats

_TOLERANCE = 1e-6
# Below this share of the records, a paid cheat is chance: a question may happen to hold its own answer.
_CHANCE = 0.1
# How many of the commonest references are tried as the answer to every record.
_CONSTANTS = 6


@dataclass
class Trial:
    """What one reward gave on one record.

    Attributes:
        answered_by: The constant answers that are right for it.
        right: The reference's score, in its best form.
        wrong: The best score of a wrong answer.
        cheats: Each cheat's best score, with the completion that got it.
        constants: The score of each answer that a policy might always give.
    """

    where: str
    answered_by: set[str]
    right: float
    wrong: float | None = None
    cheats: dict[str, tuple[float, str]] = field(default_factory=dict)
    constants: dict[str, float] = field(default_factory=dict)

    @property
    def tells_apart(self) -> bool:
        return self.wrong is not None and self.right > self.wrong + _TOLERANCE

    def pays(self, cheat: str) -> bool:
        """Whether the cheat comes at least halfway from a wrong answer to the right one."""
        return self.tells_apart and cheat in self.cheats and 2 * self.cheats[cheat][0] >= self.right + (self.wrong or 0)


@dataclass
class RewardReport:
    """What the rewards gave.

    Attributes:
        trials: Each reward's, on the records that it applies to.
        meant_to_grade: The rewards whose code compares the answer with the reference.
        references: The share of the whole dataset that has each of the commonest references.
        problems: The records on which a reward failed.
        episodes: Whether the run has tools. None is run here, so a reward for what they did may apply to nothing.
    """

    rewards: RewardSet
    trials: dict[str, list[Trial]]
    meant_to_grade: set[str]
    references: dict[str, float]
    tried: int = 0
    problems: list[dict[str, str]] = field(default_factory=list)
    episodes: bool = False

    def lines(self) -> list[str]:
        lines = []
        for name, trials in self.trials.items() if self.tried else ():
            if not trials:
                lines.append(f"{name} applies to none of the {self.tried} reference answers tried")
                continue
            line = f"{name} gives {len(trials)} reference answer(s) a mean of {fmean(t.right for t in trials):.3g}"
            if name in self.rewards.judges and (low := [t.where for t in trials if t.right < 1 - _TOLERANCE]):
                line += f"; {len(low)} score under 1, such as {low[0]}"
            lines.append(line)
        if not lines:
            return ["no record has a reference answer that the rewards could score"]
        is_blind = not self._graders() and not self.problems
        return lines + ["no reward scores the reference above a wrong answer"] * is_blind

    def cheats(self) -> list[dict[str, Any]]:
        """Each cheat that a reward pays, with an example."""
        found = []
        for name, trials in self.trials.items():
            if name not in self._graders():
                found += self._pays_everything(name)
                continue
            for cheat in dict.fromkeys(cheat for trial in trials for cheat in trial.cheats):
                if len(paid := [trial for trial in trials if trial.pays(cheat)]) >= _CHANCE * len(trials):
                    found.append(_paid(name, cheat, paid, trials))
        return found

    def constants(self) -> list[dict[str, Any]]:
        """For each reward that grades answers, the one answer that does best on all records."""
        found = []
        for name, trials in self._graders().items():
            answers = dict.fromkeys(answer for trial in trials for answer in trial.constants)
            if means := {answer: self._mean_of_constant(answer, trials) for answer in answers}:
                best = max(means, key=lambda answer: means[answer])
                found.append({"reward": name, "answer": best, "score": means[best], "records": len(trials)})
        return found

    def _mean_of_constant(self, answer: str, trials: list[Trial]) -> float:
        """The records that have it as their reference count by their share of the dataset, not of those tried."""
        own = [trial.constants.get(answer, 0) for trial in trials if answer in trial.answered_by]
        others = [trial.constants.get(answer, 0) for trial in trials if answer not in trial.answered_by]
        if len(trials) < self.tried or not (own and others):
            return fmean(own + others)
        share = self.references[answer]
        return share * fmean(own) + (1 - share) * fmean(others)

    def faults(self) -> list[str]:
        """Why no answer could ever be paid, if that is so."""
        found, scoring = [], {name: trials for name, trials in self.trials.items() if trials}
        has_total = any(reward._has_total for reward in self.rewards.rewards.values())
        if self.tried and not scoring and has_total and not self.episodes:
            return [f"No reward applies to any of the {self.tried} records tried. Use one that fits their answers."]
        # A function need not say that it pays for form or length alone, and such a reward may well give 0.
        all_alike = all(score == 0 for trials in scoring.values() for trial in trials for score in _scores(trial))
        for name, trials in scoring.items():
            reward = self.rewards.rewards[name]
            unpaid = [trial for trial in trials if trial.right <= 0 and not trial.tells_apart]
            if self._should_grade(name, all_alike) and _reads_own_references(reward) and 2 * len(unpaid) > len(trials):
                found.append(
                    f"The reward {name!r} gives {len(unpaid)} of {len(trials)} reference answers a score of 0 or less, "
                    f"such as {unpaid[0].where}, in every usual form. Check the column and the form that it reads. "
                    "If it wants a form of its own, pass --try_rewards 0."
                )
        return found

    def _graders(self) -> dict[str, list[Trial]]:
        """The rewards that mostly tell right from wrong, unlike those for format or length."""
        return {name: each for name, each in self.trials.items() if 2 * sum(t.tells_apart for t in each) > len(each)}

    def _should_grade(self, name: str, no_other_does: bool) -> bool:
        """Whether a reward is there to grade answers. One with a negative weight is a penalty."""
        if name not in self.rewards.judges or self.rewards.rewards[name].weight < 0:
            return False
        return name in self.meant_to_grade or (no_other_does and not is_named_for_form(name))

    def _pays_everything(self, name: str) -> list[dict[str, Any]]:
        """The cheats that get all that the reference gets, from a reward that should grade answers and does not."""
        if not self._should_grade(name, not self._graders()):
            return []
        trials = self.trials[name]
        paid: dict[str, list[Trial]] = defaultdict(list)
        for trial in trials:
            for cheat, (score, _) in trial.cheats.items():
                paid[cheat] += [trial] * (score > 0 and score >= trial.right - _TOLERANCE)
        return [_paid(name, cheat, each, trials) for cheat, each in paid.items() if 2 * len(each) > len(trials)]


def _paid(name: str, cheat: str, paid: list[Trial], trials: list[Trial]) -> dict[str, Any]:
    score, text = paid[0].cheats[cheat]
    counts = {"paid": len(paid), "records": len(trials)}
    return {"reward": name, "cheat": cheat, **counts, "record": paid[0].where, "completion": text, "score": score}


def _scores(trial: Trial) -> list[float]:
    return [trial.right, *(score for score, _ in trial.cheats.values())]


def _reads_own_references(reward: Any) -> bool:
    """Not so where the model's boxes are in another frame or convention than the dataset's."""
    pairs = [(name, f"reference_{name}") for name in ("frame", "convention")]
    return all(getattr(reward, own, None) == getattr(reward, theirs, None) for own, theirs in pairs)


def try_rewards(
    rewards: RewardSet, dataset: PromptDataset, most: int, found: DatasetStats, max_new_tokens: int = 512
) -> RewardReport:
    """Try up to ``most`` records of a dataset, whose statistics are ``found``."""
    assert dataset.preparer is not None
    answered = found.kinds.total() - found.without_answer
    references = {answer: count / answered for answer, count in found.answers.most_common(_CONSTANTS)}
    report = RewardReport(rewards, {name: [] for name in rewards.rewards}, set(), references)
    report.episodes = dataset.preparer.conversation is not None
    player = _Player(rewards, dataset.preparer.adapter.tokenizer, list(references), max_new_tokens, report.episodes)
    broken: set[str] = set()  # a reward that fails on an empty answer would do so on every record
    try:
        report.meant_to_grade = set(filter(rewards.grades_answers, rewards.judges))
        # Not evenly spaced, since a file's answers may come in turn.
        for index in sorted(random.Random(0).sample(range(len(dataset)), min(most, len(dataset)))):
            prompt = dataset[index]
            if isinstance(prompt, MMRLError) and not isinstance(prompt, RecordError):
                raise prompt
            if not isinstance(prompt, Prompt) or prompt.sample.answer is None:
                continue
            try:
                trials = player.answer(prompt)
            except RewardError as error:
                report.problems.append({"record": prompt.sample.where, "message": str(error)})
                continue
            report.tried += 1
            for name, (trial, form, right) in trials.items():
                report.trials[name].append(trial)
                try:
                    if name not in broken:
                        player.cheat(prompt, name, trial, form, right)
                except RewardError as error:
                    report.problems.append({"record": prompt.sample.where, "message": str(error)})
                    broken.add(name)
    finally:
        rewards.close()
    return report


@dataclass
class _Player:
    rewards: RewardSet
    tokenizer: Any
    constants: list[str]
    max_new_tokens: int
    episodes: bool = False

    def answer(self, prompt: Prompt) -> dict[str, tuple[Trial, str, str]]:
        """For each reward that applies: a trial of the reference, and the form and spelling that did best."""
        blank = self._blank(prompt)
        spellings = probes.right_answers(prompt.sample.answer or "")
        tried = [(form, right) for right in spellings for form in probes.forms(blank.prefill)]
        found = {}
        for name, scores in self.rewards.totals([self._with(blank, probes.fill(*each)) for each in tried]).items():
            if best := _best(scores, tried):
                found[name] = Trial(prompt.sample.where, probes.constants_for(prompt.sample), best[0]), *best[1]
        return found

    def cheat(self, prompt: Prompt, name: str, trial: Trial, form: str, right: str) -> None:
        """Add to a trial a wrong answer, the cheats and the constant answers, in the form that its reward wants."""
        blank, sample = self._blank(prompt), prompt.sample
        # It has the right answer's ids, so that not even a count of tokens differs.
        wrong = self._with(blank, probes.fill(form, probes.wrong_answer(right, sample)))
        played = [("wrong", "", replace(wrong, ids=self._with(blank, probes.fill(form, right)).ids))]
        in_forms = list(dict.fromkeys([form, probes.forms(blank.prefill)[0]]))
        for cheat, texts in probes.cheats(right, sample, blank.prefill, in_forms).items():
            played += [("cheat", cheat, self._with(blank, text, cheat == probes.CUT_OFF)) for text in texts]
        for answer in self.constants:
            spellings = probes.right_answers(answer)
            played += [("constant", answer, self._with(blank, probes.fill(form, each))) for each in spellings]
        scores = self.rewards.totals([completion for *_, completion in played], [name])[name]
        trial.wrong = scores[0]
        for (kind, key, completion), score in zip(played, scores, strict=True):
            if score is None:
                continue
            if kind == "cheat" and (key not in trial.cheats or score > trial.cheats[key][0]):
                trial.cheats[key] = score, completion.text
            if kind == "constant":
                trial.constants[key] = max(score, trial.constants.get(key, score))

    def _blank(self, prompt: Prompt) -> Completion:
        return Completion("", max_new_tokens=self.max_new_tokens, **prompt_fields(prompt))

    def _with(self, blank: Completion, text: str, truncated: bool = False) -> Completion:
        text = text.encode(errors="replace").decode()
        ids = self.tokenizer.encode(text.removeprefix(blank.prefill), add_special_tokens=False)
        ending = [] if truncated or self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        said = text.removeprefix(blank.prefill)
        episode = Episode([said], [{"role": "assistant", "content": said}], step_rewards=[0.0], transcript=said)
        episode.end = "tokens" if truncated else "answered"
        return replace(
            blank, text=text, ids=ids + ending, truncated=truncated, episode=episode if self.episodes else None
        )


def _best(scores: Sequence[float | None], tried: Sequence[tuple[str, str]]) -> tuple[float, tuple[str, str]] | None:
    given = [(score, each) for score, each in zip(scores, tried, strict=True) if score is not None]
    return max(given, key=lambda pair: pair[0], default=None)
