import pytest

pytest.register_assert_rewrite("support")

from support.rig import Rig  # noqa: E402


@pytest.fixture
async def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    await rig.close()
