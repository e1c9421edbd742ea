"""Recognising the rotary embedding of a merged projection, however a model spells it."""
