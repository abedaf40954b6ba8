"""A small inference engine for Llama models, whose cache and attention are these packages'."""
