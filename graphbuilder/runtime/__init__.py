"""Runs a build: sessions, caches, communicators and text generation."""
