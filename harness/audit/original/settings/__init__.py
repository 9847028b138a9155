"""Whether the checkpoint's configs and tokenizer describe the same model as the original's."""
