"""Text in and out: row files, the tokenizer, chat templates and stop strings."""
