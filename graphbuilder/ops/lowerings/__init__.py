"""The ways to emit attention. Each says why it declines a problem, and the next one takes it."""
