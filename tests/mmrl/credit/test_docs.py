"""The examples of docs/credit.md."""

import json

from tests.helpers import doc_examples, picture, read_metrics, write_jsonl


def test_the_example_config_and_record_train(project, mmrl):
    [config], [record] = (doc_examples("credit.md", language) for language in ("yaml", "json"))
    (project / "credit.yaml").write_text(config)
    picture(0).save(project / "chart.png")
    write_jsonl(project / "data.jsonl", [json.loads(record)])
    options = ["--model.credit+=CoRTCredit", "--data.batch_size=1", "--trainer.limit_val_batches=0"]
    status, printed = mmrl("fit", "--config", "run.yaml", "--config", "credit.yaml", *options)
    assert status == 0, printed
    (metrics,) = project.rglob("metrics.csv")
    assert {"train/traced_answers", "train/planning_tokens"} <= set(read_metrics(metrics.parent)[-1])
