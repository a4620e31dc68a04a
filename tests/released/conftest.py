import functools

import pytest

from tests.released import archives, make_archive


@pytest.fixture(scope="session")
def get_release_directory(tmp_path_factory):
    """A function from a format version to the directory of its unpacked archive."""

    @functools.cache
    def unpack_release(version):
        directory = tmp_path_factory.mktemp(f"format-{version}")
        make_archive.unpack_archive(archives.get_archive_path(version), directory)
        return directory

    return unpack_release


@pytest.fixture(scope="session")
def reference_clips(tmp_path_factory):
    return make_archive.write_probes(tmp_path_factory.mktemp("probes"))
