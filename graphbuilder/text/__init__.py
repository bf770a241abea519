"""Tokenizers, chat templates and parsers of answers, none of which needs a loaded model."""
