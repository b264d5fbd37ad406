"""Measures co-cheating after the fact. Training never imports it."""
