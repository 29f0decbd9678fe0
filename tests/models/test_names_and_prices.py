import datetime
from types import SimpleNamespace

import pytest

from perdure import models
from perdure.core.errors import ModelError, UsageError
from perdure.core.messages import Message
from perdure.core.usage import Usage
from perdure.models import Price, catalog
from perdure.models.services import SERVICES
from tests.models.wires import answer, ask
from tests.provider import Provider


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    monkeypatch.delenv("PERDURE_MODEL", raising=False)
    for service in SERVICES.values():
        for variable in service.key_variables + service.url_variables:
            monkeypatch.delenv(variable, raising=False)


@pytest.mark.parametrize("name", sorted(SERVICES.keys() - {"litellm"}))
async def test_each_provider_follows_its_variables_as_they_change(name, monkeypatch):
    wire = {"openai": "openai-responses", "anthropic": "anthropic", "google": "gemini"}.get(name, "openai-chat")
    for key in "first-key", "second-key":
        with Provider(answer(wire)) as provider:
            monkeypatch.setenv(SERVICES[name].url_variables[0], provider.origin)
            monkeypatch.setenv(SERVICES[name].key_variables[0], key)
            assert (await ask(models.resolve(f"{name}:a:b"))).message.model == f"{name}:a:b"
            assert any(key in value for value in provider.received[0].headers.values())


@pytest.mark.parametrize("name", [None, "gpt-4o", "nobody:x", "openai:"])
def test_a_bad_name_says_what_to_write(name):
    with pytest.raises(UsageError, match="provider:name"):
        models.resolve(name)


async def test_a_missing_key_fails_before_the_network(monkeypatch):
    monkeypatch.setattr("perdure.models.http.post", lambda *_: pytest.fail("a request was made"))
    with pytest.raises(ModelError, match="ANTHROPIC_API_KEY"):
        await ask(models.resolve("anthropic:x"))


def test_detection_prefers_a_named_model_then_a_key(monkeypatch):
    assert models.detect() == "local:"
    monkeypatch.setenv("GROQ_API_KEY", "key")
    assert models.detect().startswith("groq:")
    monkeypatch.setenv("PERDURE_MODEL", "ollama:x")
    assert models.detect() == "ollama:x"
    assert all(models.priced(f"{s.name}:{s.default_model}") for s in SERVICES.values() if s.default_model)


async def test_a_price_is_listed_overridden_or_unknown(provider):
    provider.default = "Hi"
    listed, unknown = provider.model("gpt-4o-mini"), provider.model("mine")
    own = provider.model("mine", price=Price(1, 2), context_window=9)
    costs = [(await ask(model)).usage.cost for model in (listed, unknown, own)]
    assert costs == [pytest.approx(4.5e-6), None, pytest.approx(20e-6)]
    assert [models.priced(model) for model in (listed, unknown, own, SimpleNamespace(respond=None))] == [
        True,
        False,
        True,
        False,
    ]
    assert [models.context_window(model) for model in (listed, unknown, own)] == [128_000, None, 9]


@pytest.mark.parametrize("provider_id", sorted({s.catalog for s in SERVICES.values() if s.catalog} | {"aws"}))
def test_reading_the_catalog_agrees_with_importing_it(provider_id):
    import genai_prices
    from genai_prices.data import providers

    listed = next(provider for provider in providers if provider.id == provider_id).models
    for name in [model.id.lower() for model in listed[:: len(listed) // 12 + 1]] + ["gpt-4o", "nothing"]:
        entry, imported = next(catalog._from_source(provider_id, name), None), catalog._from_package(provider_id, name)
        assert (entry and entry.id) == (imported and imported.id)
        if price := entry and catalog._listing(entry).price:
            assert price == catalog._listing(imported).price
            for sent in 1_000, 900_000:
                counts = {
                    "input_tokens": sent,
                    "output_tokens": 70,
                    "cache_read_tokens": 300,
                    "cache_write_tokens": 200,
                }
                prices = imported.get_prices(datetime.datetime.now(datetime.UTC))
                truth = prices.calc_price(genai_prices.Usage(**counts))["total_price"]
                assert price.cost(Usage(**counts)) == pytest.approx(float(truth))


def test_tokens_are_estimated_by_bytes():
    assert 100 <= models.estimate_tokens([Message.user("word" * 100)]) <= 110
    assert models.estimate_tokens([Message.user("字" * 100)]) >= 75
