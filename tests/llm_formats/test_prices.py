from datetime import UTC, datetime

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from agentwatch._llm_formats import prices
from agentwatch._records import Usage

CUSTOM_PRICES = {"mine": {"input": 2, "cache_read": 0.5, "output": 8}, "plain": {"input": 2, "output": 8}}
CACHED_USAGE = Usage(10_000, 500, cache_read_tokens=8_000)


def test_cache_rate_defaults_to_input_rate():
    assert prices.find_custom_model(CUSTOM_PRICES, "mine").compute_cost(CACHED_USAGE) == pytest.approx(0.012)
    assert prices.find_custom_model(CUSTOM_PRICES, "plain").compute_cost(CACHED_USAGE) == pytest.approx(0.024)


def test_custom_price_matches_only_dated_versions():
    entries = [
        prices.find_custom_model(CUSTOM_PRICES, name)
        for name in ("mine-2026-01-31", "mine-20260131", "mine-mini", "")
    ]
    assert [entry is not None for entry in entries] == [True, True, False, False]


@pytest.mark.parametrize("input_tokens", [10_000, 200_000, 300_000])
def test_flat_rates_match_catalogue_price_for_all_models(input_tokens):
    counts = {
        "input_tokens": input_tokens,
        "output_tokens": 700,
        "cache_read_tokens": 3000,
        "cache_write_tokens": 50,
    }
    compared_count = 0
    for provider in get_snapshot().providers:
        for model in provider.models:
            model_info = prices.get_model_info(f"{provider.id}/{model.id}")
            if model_info.catalogue_price is None:
                continue
            expected = model_info.catalogue_price.calc_price(
                genai_prices.Usage(**counts, output_reasoning_tokens=200)
            )
            cost = model_info.compute_cost(Usage(**counts, reasoning_tokens=200))
            if cost is not None:
                assert cost == pytest.approx(float(expected["total_price"])), model.id
                compared_count += 1
    assert compared_count > 300


@pytest.mark.parametrize("name", ["gpt-4o", "gpt-4o-2024-08-06", "openai/gpt-4o", "openai:gpt-4o"])
def test_model_name_variants_resolve_to_same_price(name):
    expected = genai_prices.calc_price(
        genai_prices.Usage(input_tokens=1000, output_tokens=10),
        "gpt-4o",
        genai_request_timestamp=datetime.now(UTC),
    )
    model_info = prices.get_model_info(name, "http://127.0.0.1:9/v1")
    assert (model_info.provider, model_info.context_window) == ("openai", 128_000)
    assert model_info.compute_cost(Usage(1000, 10)) == pytest.approx(float(expected.total_price))


def test_url_identifies_provider_of_unknown_model():
    model_info = prices.get_model_info("no-such-model", "https://api.groq.com/openai/v1/")
    assert (model_info.provider, model_info.compute_cost(CACHED_USAGE)) == ("groq", None)


def test_web_searches_and_priority_tier_increase_cost():
    plain = prices.get_model_info("gpt-4o")
    assert plain.compute_cost(CACHED_USAGE, {"web_searches": 2}) > plain.compute_cost(CACHED_USAGE)
    assert prices.get_model_info("gpt-4o", service_tier="priority").compute_cost(
        CACHED_USAGE
    ) > plain.compute_cost(CACHED_USAGE)
