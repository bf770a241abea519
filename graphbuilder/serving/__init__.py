"""`graphbuilder serve`: the OpenAI protocol in front of the engine."""
