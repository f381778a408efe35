from tests.recording.conftest import in_a_folder  # noqa: F401
