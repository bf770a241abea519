"""`graphbuilder serve`: the OpenAI protocol in front of one running batch."""
