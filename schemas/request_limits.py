"""What an HTTP request to rollbus may hold. The middleware loads this in vLLM's environment, so it imports nothing."""

MAX_JSON_VALUES = 1 << 22
"""Parsed, an empty list takes twenty times the room of its text. A prompt has a value for each token."""
MAX_MESSAGES = 10_000
MAX_TOOLS = 1_000

TOO_MANY_VALUES = f"The request's body has more than {MAX_JSON_VALUES} JSON values."


def has_too_many_values(body: bytes) -> bool:
    """Count a JSON text's values without parsing it. Commas and brackets within strings count too."""
    return len(body) > MAX_JSON_VALUES and sum(map(body.count, b",[{")) > MAX_JSON_VALUES
