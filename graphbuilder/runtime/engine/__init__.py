"""The one engine under generate, chat, stream, embed and serve: schedule, run, postprocess."""
