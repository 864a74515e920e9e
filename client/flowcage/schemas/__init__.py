"""JSON Schemas that a script wrote: vetting them, and checking replies against them."""
