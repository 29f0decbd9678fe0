import pytest

from perdure.django import asubmit, submit
from perdure.testing import drain


def test_a_sync_test(django_user_model):
    run = submit("support", "who", user=django_user_model.objects.create(username="ada"))
    drain()
    assert run.sync(run.status()) == "completed"
    assert run.result_sync().output == "ada 0 en-us UTC"


@pytest.mark.asyncio
@pytest.mark.django_db(transaction=True)
async def test_an_async_test(django_user_model):
    run = await asubmit("support", "awho", user=await django_user_model.objects.acreate(username="ada"))
    assert (await run.result()).output == "ada 0 en-us UTC"


def test_a_test_with_no_database():
    with pytest.raises(RuntimeError, match="Database access not allowed"):
        drain()
