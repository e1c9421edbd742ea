"""The memory traffic of every fallback kernel of some models, beside stock dlight's. See __main__.py."""
