import runpy
import warnings
from importlib import import_module
from types import SimpleNamespace

from lightning.fabric.utilities import warnings as lightnings

import mmrl.cli as cli


def test_a_warning_from_lightning_has_no_source_path(monkeypatch):
    shown = []

    def warn(_):
        shown.append(warnings.formatwarning("Look.", UserWarning, lightnings.__file__, 1))

    def first_import(name):
        import_module(name)
        runpy.run_path(lightnings.__file__)
        return SimpleNamespace(run=warn)

    monkeypatch.setattr(cli, "import_module", first_import)
    cli.main(["fit"])
    assert shown == ["mmrl: warning: Look.\n"]


def test_the_quickstart_warns_of_nothing_but_its_random_models_answers(project, mmrl, tiny, caplog):
    short = "--trainer.max_steps 1 --trainer.limit_val_batches 1 --data.val_batch_size 2 --data.batch_size 1"
    with warnings.catch_warnings(record=True) as shown:
        warnings.resetwarnings()
        for hidden in (DeprecationWarning, PendingDeprecationWarning, ResourceWarning):  # as Python starts
            warnings.simplefilter("ignore", hidden)
        status, printed = mmrl("fit", "--config", "quickstart", "--model.model_name", tiny("smolvlm"), *short.split())
    assert status == 0, printed
    assert [str(each.message) for each in shown if not str(each.message).startswith("At step 1, ")] == []
    assert [record.getMessage() for record in caplog.records if record.levelname == "WARNING"] == []
