"""The openai and anthropic clients, connected to the scripted server, for the `model` fixture."""

import anthropic
import openai

from tests.support.model_server import ModelServer

HELLO = [{"role": "user", "content": "Hello"}]
PRICES = {"m": {"input": 2, "cache_read": 0.5, "output": 8, "context_window": 20_000}}


class ModelServerWithClients(ModelServer):
    """A `ModelServer` with a sync client of each provider. The model "m" has a price in `PRICES`."""

    def __init__(self):
        super().__init__()
        self.openai = openai.OpenAI(base_url=self.openai_url, api_key="test")
        self.anthropic = anthropic.Anthropic(base_url=self.anthropic_url, api_key="test")

    def create_async_openai(self):
        return openai.AsyncOpenAI(base_url=self.openai_url, api_key="test")

    def create_async_anthropic(self):
        return anthropic.AsyncAnthropic(base_url=self.anthropic_url, api_key="test")

    def create_completion(self, **options):
        return self.openai.chat.completions.create(**{"model": "m", "messages": HELLO} | options)

    def close(self):
        super().close()
        self.openai.close()
        self.anthropic.close()
