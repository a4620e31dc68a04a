import filelock
import pytest

from tests.runs import harness


def build_once(directory, build_directory):
    """Calls `build(directory)` unless another test or xdist worker has completed that call."""
    completion_marker = directory.with_suffix(".done")
    with filelock.FileLock(directory.with_suffix(".lock")):
        if not completion_marker.exists():
            build_directory(directory)
            completion_marker.touch()
    return directory


@pytest.fixture(scope="session")
def clip_table(shared_tmp_path):
    return build_once(shared_tmp_path / "clips", harness.write_dataset) / "clips.csv"


@pytest.fixture(scope="session")
def evaluation_table(shared_tmp_path):
    def write_clips(directory):
        harness.write_dataset(directory, prefix="new", clips_per_class=3)

    return build_once(shared_tmp_path / "evaluation_clips", write_clips) / "clips.csv"


@pytest.fixture(scope="session")
def get_trained_run(shared_tmp_path, clip_table, evaluation_table):
    """A function from a config name to a finished two-fold run, which tests must not modify."""

    def get_run(config_name):
        def train_run(workdir):
            harness.train_system(
                config_name, clip_table, workdir, report=True, data__evaluation=evaluation_table
            )

        return build_once(shared_tmp_path / config_name, train_run)

    return get_run
