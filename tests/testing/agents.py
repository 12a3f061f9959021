"""A small agent for the replay tests. `executed_calls` records which function bodies were executed."""

from agentwatch import watch_loop, watch_tool

executed_calls = []
# For pytest in a subprocess, where the frameworks' plugins would take seconds to import.
SINGLE_PLUGIN_ENVIRONMENT = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "pytest_agentwatch"}


@watch_tool
def search(query):
    executed_calls.append(query)
    return {"hits": [query.upper(), len(executed_calls)]}


@watch_loop
def search_agent(*queries):
    return [search(query) for query in queries]
