import pytest

import anyshift
from tests.planning import small_world, tints  # noqa: F401
from tests.tiny import QUICK


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    """MLflow on an empty local store."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/runs.db")
    import mlflow

    return mlflow


@pytest.mark.usefixtures("small_world")
def test_settings_metrics_and_the_model_reach_the_store(mlflow, stripes_folder):
    model = anyshift.train(stripes_folder, "erm", settings=QUICK, epochs=3, mlflow=True)
    run = mlflow.last_active_run()
    assert (run.info.run_name, run.info.status) == ("erm", "FINISHED")
    assert run.data.params.items() >= {"method": "erm", "epochs": "3"}.items()
    assert run.data.metrics["model.accuracy"] == model.info["validation"]["accuracy"]
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "validation.loss")
    assert sorted(metric.step for metric in history) == [1, 2, 3]
    copy = mlflow.artifacts.download_artifacts(f"runs:/{run.info.run_id}/model")
    assert anyshift.load(copy).fingerprint == model.fingerprint

    with mlflow.start_run() as own:  # the default model, into the caller's run
        model = anyshift.train(tints(), "auto", mlflow=True)
        assert mlflow.active_run() is own
    assert mlflow.get_run(own.info.run_id).data.tags["anyshift.fingerprint"] == model.fingerprint

    with mlflow.start_run(own.info.run_id):  # which is taken now
        second = anyshift.train(stripes_folder, "second", settings=QUICK, epochs=1, mlflow=True)
    (child,) = mlflow.search_runs(
        filter_string=f"tags.mlflow.parentRunId = '{own.info.run_id}'", output_format="list"
    )
    assert child.data.tags["anyshift.fingerprint"] == second.fingerprint

    with pytest.raises(anyshift.UserError, match="absent"):
        anyshift.train("absent", "failed", settings=QUICK, mlflow=True)
    assert mlflow.last_active_run().info.status == "FAILED"


def test_a_wrong_store_is_reported_before_training(
    mlflow, command, stripes_folder, monkeypatch, tmp_path
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://store")
    code, _, said = command("train", stripes_folder, "--out", "model", "--mlflow")
    assert code == 2 and "Check MLFLOW_TRACKING_URI" in said and not (tmp_path / "model").exists()
