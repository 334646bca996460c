import pytest
from lightning.pytorch import Callback
from mmrl.callbacks import RunReport

from mmrl import GRPO, VideoKTR
from tests.helpers import fit, fit_on_video, make_module, read_metrics
from tests.mmrl.pages.reading import read_page


def lines(page, title):
    """The points of a chart's lines, by label."""
    (svg,) = (each for each in page.find("svg") if each.attributes["aria-label"] == f"{title} by step")
    return {line.attributes["data-line"]: [dot.text for dot in line.find("title")] for line in svg.find("g")}


def status(page):
    return page.find(".status")[0].text


def test_the_page_has_what_was_logged_and_is_whole_after_a_resume(project, mmrl):
    options = ["--config", "run.yaml", "--trainer.callbacks+", "AdaptiveEntropyBonus"]
    assert mmrl("fit", *options)[0] == 0
    resume = ["--ckpt_path", "runs/version_0/checkpoints/last.ckpt", "--trainer.max_steps", "3"]
    assert mmrl("fit", *options, *resume)[0] == 0
    first, page = (read_page(project / f"runs/version_{number}/report.html") for number in (0, 1))
    rows = [row for number in (0, 1) for row in read_metrics(project / f"runs/version_{number}")]

    def logged(name):
        return list(dict.fromkeys(f"step {row['step']:.0f}: {row[name]:.3g}" for row in rows if name in row))

    assert (len(logged("train/reward")), len(logged("val/reward"))) == (3, 4)
    assert lines(page, "Reward") == {"train": logged("train/reward"), "val": logged("val/reward")}
    assert lines(page, "Entropy")["train"] == logged("train/entropy")
    assert lines(page, "Entropy")["target"] == ["step 1: 0.2", "step 2: 0.2", "step 3: 0.2"]
    assert lines(page, "Completion length")["train"] == logged("train/length")
    assert lines(page, "Validation") == {"pass@1": logged("val/pass@1")}
    assert list(lines(page, "Seconds a step")) == ["sample", "reward", "signals", "update", "step"]
    tabs = [label.text for tabs in page.find(".tabs") for label in tabs.find("label")]
    assert tabs == ["Step 1", "Step 2", "Step 3", "Before training", "Step 3"]
    assert page.find(".panel")[0] == first.find(".panel")[0]
    assert [len(group.find("img")) for group in page.find(".panel")[-1].find(".group")] == [1, 0, 2, 1]
    assert status(page) == "finished"


@pytest.mark.parametrize(("command", "heading"), [("validate", "Held-out accuracy"), ("predict", "Predictions")])
def test_other_commands_write_one_too(project, mmrl, command, heading):
    assert mmrl(command, "--config", "run.yaml")[0] == 0
    page = read_page(project / "runs/version_0/report.html")
    assert (heading in page.text, status(page), len(page.find("img"))) == (True, "finished", 4)
    assert [each.text for each in page.find(".question")][:2] == ["What is it?", "Two and two?"]


def test_validating_a_checkpoint_shows_the_new_scores_and_not_those_of_its_run(project, mmrl):
    (project / "fixed.py").write_text("def seven(completion):\n    return 7\n")
    assert mmrl("fit", "--config", "run.yaml")[0] == 0
    options = ["--ckpt_path", "runs/version_0/checkpoints/last.ckpt", "--model.rewards", "[fixed.py:seven]"]
    assert mmrl("validate", "--config", "run.yaml", *options)[0] == 0
    page = read_page(project / "runs/version_1/report.html")
    cards = page.find(".headlines")[0].find(".card")
    assert {card.find("small")[0].text: card.find("b")[0].text for card in cards}["Held-out reward"] == "7"
    assert [label.text for tabs in page.find(".tabs") for label in tabs.find("label")] == ["Completions"]


def test_tokens_are_shaded_by_the_credit_that_they_got_beside_their_frames(tiny, tmp_path):
    seen = fit_on_video(make_module(VideoKTR, tiny(), kl_coef=0), callbacks=[RunReport()], default_root_dir=tmp_path)
    rollouts, group = seen.rollouts[0], read_page(tmp_path / "report.html").find(".group")[0]
    assert [caption.text for caption in group.find("figcaption")] == ["0.0 s", "0.5 s", "1.0 s", "1.5 s"]
    credit = rollouts.token_advantage[:3]
    assert not rollouts.loss_mask[:3].all()
    for row, answer in zip(
        rollouts.reward[:3].argsort(descending=True, stable=True), group.find(".completion"), strict=True
    ):
        tokens, length = answer.find(".t"), rollouts.lengths[row]
        signed = [token.style("--c") * (-1 if "down" in token.classes else 1) for token in tokens]
        assert signed == pytest.approx((credit[row, :length] / credit.abs().max()).tolist(), abs=0.006)
        assert ["out" not in token.classes for token in tokens] == rollouts.loss_mask[row, :length].tolist()


def test_the_page_is_there_during_the_run_and_says_when_that_stopped(tiny, tmp_path):
    class Interrupt(Callback):
        def on_train_batch_start(self, trainer, *_):
            page = read_page(tmp_path / "report.html")
            assert status(page) == "running"
            if trainer.global_step == 1:
                assert len(lines(page, "Reward")["train"]) == 1
            if trainer.global_step == 2:
                raise MemoryError

    with pytest.raises(MemoryError):
        fit(make_module(GRPO, tiny()), 5, callbacks=[RunReport(), Interrupt()], default_root_dir=tmp_path)
    page = read_page(tmp_path / "report.html")
    assert (status(page), len(lines(page, "Reward")["train"])) == ("stopped", 2)
    assert "step 2 of 5" in page.text


def test_a_page_that_cannot_be_written_leaves_nothing_and_does_not_stop_the_run(tiny, tmp_path):
    (tmp_path / "report.html").mkdir()
    with pytest.warns(UserWarning, match="Could not write"):
        seen = fit(make_module(GRPO, tiny()), 2, callbacks=[RunReport()], default_root_dir=tmp_path)
    assert (len(seen.rollouts), [path.name for path in tmp_path.iterdir()]) == (2, ["report.html"])
